"""Functions that make a `Program` from a `ModelSpec`, or rewrite one."""
