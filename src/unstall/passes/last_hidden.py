"""The model's last hidden states, for every token. A program makes them only for its draws, inside its head."""

from dataclasses import replace
from itertools import pairwise

from unstall.ir.operands import Buffer
from unstall.ir.ops import Linear, Normalize, Pick
from unstall.ir.program import Program, stream_of


def last_hidden_op(program: Program) -> Linear | Normalize | None:
    """What makes them from the stream, once the program has run. None where they are the stream as it stands."""
    stream = stream_of(program.spec)
    for pick, reader in pairwise(program.ops):
        if isinstance(pick, Pick) and pick.source == stream and isinstance(reader, Linear):
            if program.spec.embedding.width is not None:
                return replace(reader, out=Buffer("last_hidden", reader.out.width, dtype="float32"), source=stream)
            return Normalize(stream, stream, reader.norm) if reader.norm else None
    return None
