"""Benchmarks. Run them from the checkout's root, as `python -m bench.NAME`."""
