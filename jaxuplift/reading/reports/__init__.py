"""A platform's report as the treatment side: from its rows to one rate for each cell."""
