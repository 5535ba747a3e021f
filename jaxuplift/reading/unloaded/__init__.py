"""From a table that is not loaded to a sample of it, and a stream of its encoded batches."""
