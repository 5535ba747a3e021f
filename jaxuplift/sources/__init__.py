"""Where rows and rates come from, other than a table of people in memory."""
