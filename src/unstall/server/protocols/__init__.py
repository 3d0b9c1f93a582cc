"""One module for each protocol. Each turns its request into an `Ask`, and the model's `Piece`s into its reply."""

from unstall.server.errors import ErrorShape
from unstall.server.protocols import openai


def error_shape_at(path: str) -> ErrorShape:
    """For a request that is refused before it reaches a route."""
    return openai.error_object
