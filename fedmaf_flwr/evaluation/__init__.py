"""Thresholds, the decision rule, endpoints and their intervals, all from a table of predictions."""
