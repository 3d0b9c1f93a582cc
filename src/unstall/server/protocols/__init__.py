"""One module for each protocol. Each turns its request into an `Ask`, and the model's `Piece`s into its reply."""

from unstall.server.errors import ErrorShape
from unstall.server.protocols import messages, openai


def error_shape_at(path: str) -> ErrorShape:
    """The path may begin with wherever the app is mounted, and need not be a route."""
    return messages.error_object if "/v1/messages" in path else openai.error_object
