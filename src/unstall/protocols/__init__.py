"""OpenAI's and Anthropic's requests and replies, apart from HTTP. The server and `unstall batch` share them.

Each protocol's module turns its request into an `Ask`, and the model's `Piece`s into its reply.
"""
