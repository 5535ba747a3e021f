"""Before a geo test: which regions to test, and what the test will be able to detect."""
