"""Between the user's arguments and the engine: options, loading, prompts and the reading of results."""
