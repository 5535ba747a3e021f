"""Bases, and the model that every estimator returns."""
