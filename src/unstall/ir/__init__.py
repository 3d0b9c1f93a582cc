"""What to compute and what to run now, as plain data: specs, ops, weights and steps. No I/O."""
