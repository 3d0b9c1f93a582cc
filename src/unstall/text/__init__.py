"""Between text and token ids: tokenizers, chat templates, and text that streams."""

from unstall.text.stream import TextStream
from unstall.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer"]
