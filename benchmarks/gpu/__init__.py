"""The tests and the benchmark for an NVIDIA GPU. Run `python -m benchmarks.gpu`."""
