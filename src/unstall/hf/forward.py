"""Calling the model: the logits at every position, and the loss."""

from contextlib import closing
from typing import Any

import torch
from transformers.modeling_outputs import CausalLMOutput

from unstall.api.runtime import Runtime
from unstall.core import checks
from unstall.core.errors import ArgumentError
from unstall.hf.batch import read_batch
from unstall.hf.rejections import unsupported
from unstall.hf.settings import INNER_OUTPUTS, check_inputs

IGNORED_LABEL = -100


def forward(
    runtime: Runtime,
    input_ids: torch.Tensor | None = None,
    attention_mask: torch.Tensor | None = None,
    *,
    labels: torch.Tensor | None = None,
    logits_to_keep: int = 0,
    return_dict: bool | None = None,
    use_cache: bool | None = None,
    **others: Any,
) -> Any:
    """The logits are float32, and zero at padding. There is no cache in the output: prefixes are reused by content."""
    for name in INNER_OUTPUTS:
        if others.pop(name, None):
            raise unsupported(name)
    for name in ("cache", "past_key_values"):
        if others.pop(name, None) is not None:
            raise unsupported(
                f"{name} in a forward call", "Pass the whole text with logits_to_keep=1, or use generate."
            )
    check_inputs(others)
    if input_ids is None:
        raise ArgumentError("The model needs input_ids.")
    batch = read_batch(input_ids, attention_mask, runtime.prompter.vocabulary)
    kept = min(checks.whole_number("logits_to_keep", logits_to_keep, 0) or batch.width, batch.width)
    prompts = batch.prompts()
    runtime.prompter.room_after(max(prompts, key=len), least=0)
    rows: list[list[Any]] = [[] for _ in prompts]
    with closing(runtime.logits(prompts, every_position=kept > 1)) as results:
        for index, result in results:
            rows[index].append(result)
    logits = torch.zeros(batch.rows, kept, runtime.prompter.vocabulary, dtype=torch.float32, device=batch.device)
    for target, real, row in zip(logits, batch.real[:, -kept:], rows, strict=True):
        if real.any():
            target[batch.tensor(real)] = batch.stack(row[-real.sum() :])
    output = CausalLMOutput(loss=None if labels is None else _loss(logits, labels), logits=logits)
    return output.to_tuple() if return_dict is False else output


def _loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    if not isinstance(labels, torch.Tensor):
        raise checks.refuse("labels", labels, "a tensor")
    if labels.shape != logits.shape[:2]:
        raise ArgumentError(f"labels must have the shape {tuple(logits.shape[:2])}, not {tuple(labels.shape)}.")
    targets = labels[:, 1:].to(logits.device).flatten()
    checks.token_ids("labels", targets[targets != IGNORED_LABEL], logits.shape[2])
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets, ignore_index=IGNORED_LABEL)
