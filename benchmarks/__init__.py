"""Speed and memory, each beside its fastest peer. `python -m benchmarks` prints the table."""
