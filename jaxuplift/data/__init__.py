"""The two tables, their encoding, and the checks on input."""
