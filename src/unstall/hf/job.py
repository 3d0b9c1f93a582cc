"""`GenerateCall`: one call of `generate`, with its input, special tokens and lengths settled."""

from typing import Any

import numpy as np
import torch
from transformers import EosTokenCriteria, GenerationConfig, MaxLengthCriteria

from unstall.api.prompts import Prompter
from unstall.core import checks
from unstall.core.errors import ArgumentError, warn
from unstall.core.frozen import frozen
from unstall.engine.sequence import Claim
from unstall.hf.batch import Batch
from unstall.hf.continuing import read_prompts
from unstall.hf.past import Past
from unstall.hf.settings import DEFAULT_NEW_TOKENS

MAX_ROWS = 65536


@frozen
class GenerateCall:
    settings: GenerationConfig
    batch: Batch  # a row for each beam or returned sequence
    vocabulary: int
    end_tokens: list[int]
    pad: int | None
    min_new_tokens: int
    wanted_tokens: int
    room: int  # what the context leaves after the longest prompt
    whole: Past  # `batch` after any cached tokens that the input leaves out, and the claims that its rows follow
    claims: tuple[Claim | None, ...]  # for each row, if the caller will keep a cache

    @property
    def new_tokens(self) -> int:
        return min(self.wanted_tokens, self.room)

    def past_of(self, ids: np.ndarray) -> Past:
        """What a cache holds once `batch` has grown to these ids. The model has not been fed their last column."""
        new = ids[:, self.batch.width : -1]
        return Past(self.whole.batch.followed_by(Batch(new, np.ones(new.shape, bool), self.batch.device)), self.claims)

    @property
    def keeps_scores(self) -> bool:
        return bool(self.settings.return_dict_in_generate and self.settings.output_scores)

    @property
    def keeps_logits(self) -> bool:
        return bool(self.settings.return_dict_in_generate and self.settings.output_logits)


def make_job(
    settings: GenerationConfig,
    prompter: Prompter,
    input_ids: Any,
    mask: Any,
    criteria: list[Any],
    device: torch.device,
    past: Past | None,
    keeps_cache: bool,
) -> GenerateCall:
    """`device` is the model's. A length or end-token criterion takes the place of that setting."""
    given = {type(criterion): criterion for criterion in criteria}
    ends = given[EosTokenCriteria].eos_token_id if EosTokenCriteria in given else settings.eos_token_id
    end_tokens = token_list("eos_token_id", ends)
    pad = next(
        (token for token in (*token_list("pad_token_id", settings.pad_token_id), *end_tokens) if token >= 0), None
    )
    if input_ids is None:
        if settings.bos_token_id is None:
            raise ArgumentError("With no input_ids, generation starts from bos_token_id, and this model has none.")
        input_ids = torch.tensor([token_list("bos_token_id", settings.bos_token_id)], device=device)
    copies = max(settings.num_beams, settings.num_return_sequences)
    batch, whole = read_prompts(past, input_ids, mask, prompter.vocabulary, None if pad in end_tokens else pad, copies)
    if mask is not None and not batch.real[:, -1].all():
        warn(
            "The batch is padded on the right. Each row continues from its last real token, but its new tokens come "
            "after the padding. Set padding_side='left' on the tokenizer."
        )
    if batch.rows * copies > MAX_ROWS:
        raise ArgumentError(
            f"This call makes {batch.rows * copies:,} sequences, and {MAX_ROWS:,} is the most. Split it."
        )
    room = prompter.room_after(max(whole.batch.prompts(), key=len))
    wanted = _wanted_tokens(settings, batch.width, room)
    if MaxLengthCriteria in given:
        wanted = max(1, given[MaxLengthCriteria].max_length - batch.width)
    if settings.min_new_tokens is not None:
        least = checks.whole_number("min_new_tokens", settings.min_new_tokens)
    else:
        least = checks.whole_number("min_length", settings.min_length or 0) - batch.width
    batch, whole = batch.repeated(copies), whole.select(np.arange(batch.rows).repeat(copies))
    # A beam's sequence changes rows as it goes.
    claims = tuple(Claim() if keeps_cache and settings.num_beams == 1 else None for _ in range(batch.rows))
    return GenerateCall(
        settings, batch, prompter.vocabulary, end_tokens, pad, max(least, 0), wanted, room, whole, claims
    )


def token_list(name: str, value: Any) -> list[int]:
    """From nothing, one id, or any collection or tensor of them."""
    if value is None:
        return []
    if isinstance(value, torch.Tensor | np.ndarray):
        value = value.reshape(-1).tolist()
    values = value if isinstance(value, list | tuple | set | range) else [value]
    return [checks.whole_number(name, token) for token in values]


def _wanted_tokens(settings: GenerationConfig, width: int, room: int) -> int:
    if settings.max_new_tokens is not None:
        return _length("max_new_tokens", settings.max_new_tokens)
    if settings.max_length is None:
        warn(f"No length was given, so generation stops after {DEFAULT_NEW_TOKENS} tokens. Set max_new_tokens.")
        return min(DEFAULT_NEW_TOKENS, room)
    if width >= settings.max_length:
        raise ArgumentError(
            f"The input has {width} tokens, but max_length, which counts them, is {settings.max_length}. Raise it, or "
            "set max_new_tokens."
        )
    return _length("max_length", settings.max_length) - width


def _length(name: str, value: Any) -> int:
    """Sliders give floats, and arithmetic on a mask gives tensors."""
    return int(np.ceil(checks.real_number(name, value.item() if hasattr(value, "item") else value, 0, 1e18)))
