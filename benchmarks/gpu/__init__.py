"""Proves an NVIDIA GPU. Run `python -m benchmarks.gpu`."""
