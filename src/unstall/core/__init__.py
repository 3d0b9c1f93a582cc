"""The types that every other layer shares. Nothing here imports another layer."""
