"""Regression, groups, passes and solvers, on NumPy or JAX. None of it knows of uplift."""
