"""Frames, files, devices, plots and the demo: knows people and other libraries."""
