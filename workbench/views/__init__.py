"""Terminal text, figures, the report and the dashboard, all drawn from one result record."""
