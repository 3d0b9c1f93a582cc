"""unstall against other CPU engines: `python -m benchmarks.cpu`."""
