"""What `python -m benchmarks` times: the core, every public call, and the first calls."""
