"""The dashboard. `state` holds the state and does the work; each panel draws a part of it and knows no other."""

from workbench.views.dashboard.app import Workbench

__all__ = ["Workbench"]
