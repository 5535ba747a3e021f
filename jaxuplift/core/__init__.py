"""Data, bases, moments, the objective and linear algebra: knows only arrays."""
