"""`label ≈ multiplier · h(x)`: its candidates and their stack. It knows only arrays."""
