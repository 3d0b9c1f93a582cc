"""What sequences keep on the back end between steps, as the scheduler sees it: one manager for each kind of store."""
