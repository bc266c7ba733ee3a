"""Plotly figures as plain dictionaries, which the dashboard and the report draw with the same script."""
