"""The rates of a treatment table that is not in memory."""
