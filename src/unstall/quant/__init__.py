"""How weights are quantised, apart from any kernel's layout."""
