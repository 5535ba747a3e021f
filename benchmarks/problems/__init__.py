"""The problems that the suites and the tests draw, beyond `jaxuplift.scenarios`."""
