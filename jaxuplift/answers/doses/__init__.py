"""Diminishing returns: the curve of a dose, and the budget that follows from it."""
