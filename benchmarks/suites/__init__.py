"""The long benchmarks, most of them statistical. Each module is a subcommand."""
