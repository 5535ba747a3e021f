"""Intervals, diagnostics, evaluation, policies and bounds: knows a model and data."""
