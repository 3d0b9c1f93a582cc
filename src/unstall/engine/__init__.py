"""The one generation loop: pages, scheduling, drafts, and the threads that share it."""
