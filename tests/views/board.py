"""The dashboard through its widgets, with no browser."""

from bs4 import BeautifulSoup

import workbench
from tests.views.lab_server import PATIENCE
from workbench.views.dashboard.widgets import Pane


class Board:
    def __init__(self, *given, **options):
        self.dashboard = workbench.Workbench(*given, **{"engine": "rules", "tokens": 64} | options)
        self.start = self.dashboard._start
        vars(self).update({name.lower(): panel for name, panel in self.dashboard._panels.items()})

    def settled(self):
        assert self.dashboard._worker.wait(PATIENCE)
        return self

    def press(self, button):
        assert button in self.settled().shown() and not button.disabled
        button.click()
        return self.settled()

    def shown(self, widget=None):
        widget = widget or self.dashboard._widget
        inside = (one for child in getattr(widget, "children", ()) for one in self.shown(child))
        return [] if widget.layout.display == "none" else [widget, *inside]

    def widgets(self, widget=None):
        """Hidden ones too."""
        widget = widget or self.dashboard._widget
        return [widget, *(one for child in getattr(widget, "children", ()) for one in self.widgets(child))]

    @property
    def page(self):
        return BeautifulSoup("".join(one.html for one in self.shown() if isinstance(one, Pane)), "html.parser")

    @property
    def text(self):
        return " ".join(self.page.get_text().split())

    @property
    def result(self):
        return self.dashboard.wait(PATIENCE)

    def python(self, panel):
        return BeautifulSoup(panel._python.html, "html.parser").pre.get_text()
