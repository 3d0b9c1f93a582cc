"""`unstall batch`: a file of requests in, a file of results out, and a second run that does only what is missing."""
