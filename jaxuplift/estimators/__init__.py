"""The estimators that solve the paper's objective."""
