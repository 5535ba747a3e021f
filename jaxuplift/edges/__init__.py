"""Streams and devices, plots, and the demo."""
