"""Regions by periods: what a region would have shown without its test. It runs on the host."""
