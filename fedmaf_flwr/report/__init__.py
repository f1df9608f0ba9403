"""Presenting a run's results: the terminal's tables, report.html and the model card."""
