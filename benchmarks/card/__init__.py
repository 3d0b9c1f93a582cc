"""The tests and the benchmark for an NVIDIA card. Run `python -m benchmarks.card`."""
