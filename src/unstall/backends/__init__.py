"""Back ends: each runs a `Program`, one `Step` at a time."""
