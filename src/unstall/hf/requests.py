"""The options that the engine applies by itself, as a `Request` for each row."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch

from unstall.api.options import COLDEST
from unstall.engine.sequence import Request
from unstall.hf.bans import Bans
from unstall.hf.job import GenerateCall, token_list
from unstall.hf.past import weakly
from unstall.hf.processors import sequence_biases
from unstall.ir.sampling import Sampling, derive_key
from unstall.ir.step import Bias

_IN_ENGINE = {
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "bad_words_ids",
    "min_new_tokens",
    "suppress_tokens",
    "begin_suppress_tokens",
    "renormalize_logits",  # changes no draw, so it is applied to the scores that are returned
}


def beyond_engine(job: GenerateCall, options: list[str]) -> list[str]:
    """Those of the options in use that need transformers' processors between one step and the next."""
    plain_bias = all(len(tokens) == 1 or bias == -math.inf for tokens, bias in sequence_biases(job).items())
    in_engine = _IN_ENGINE | {"sequence_bias"} if plain_bias else _IN_ENGINE
    if job.whole.batch.width > job.batch.width:  # transformers does not penalise what is only in the cache
        in_engine = in_engine - {"repetition_penalty"}
    return [name for name in options if name not in in_engine]


def make_requests(job: GenerateCall) -> list[Request]:
    settings = job.settings
    # Drawn from torch's generator, so that `torch.manual_seed` decides it.
    seed = int(torch.randint(2**63 - 1, (), device="cpu")) if settings.do_sample else 0
    biases = _biases(job)
    single = {tokens[0]: bias for tokens, bias in biases.items() if len(tokens) == 1}
    bias = Bias(np.array(list(single), np.int32), np.array(list(single.values()), np.float32)) if single else None
    phrases: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for tokens in biases:
        if len(tokens) > 1:
            phrases[tokens[:-1]].append(tokens[-1])
    at_first = _known(token_list("begin_suppress_tokens", settings.begin_suppress_tokens), job)
    ngram = max(settings.no_repeat_ngram_size or 0, 0)
    sampling, ends = _sampling(job), frozenset(_known(job.end_tokens, job))
    return [
        Request(
            prompt,
            job.new_tokens,
            sampling,
            derive_key(seed, row),
            ends,
            job.min_new_tokens,
            bias,
            Bans(job.batch.ids[row].tolist(), len(prompt), job.vocabulary, phrases, ngram, at_first)
            if phrases or ngram or at_first
            else None,
            keep_logits=job.keeps_logits,
            keep_scores=job.keeps_scores,
            claim=weakly(job.claims[row]),
            follows=weakly(job.whole.claims[row]),
        )
        for row, prompt in enumerate(job.whole.batch.prompts())
    ]


def steered_requests(job: GenerateCall) -> list[Request]:
    """For rows whose tokens the caller chooses from their logits."""
    return [
        Request(prompt, job.new_tokens, keep_logits=True, steered=True, claim=weakly(claim), follows=weakly(followed))
        for prompt, claim, followed in zip(job.whole.batch.prompts(), job.claims, job.whole.claims, strict=True)
    ]


def _biases(job: GenerateCall) -> dict[tuple[int, ...], float]:
    words = [tuple(word) for word in job.settings.bad_words_ids or ()]
    banned = [word for word in words if len(word) > 1 or (word and word[0] not in job.end_tokens)]
    banned += [(token,) for token in _known(token_list("suppress_tokens", job.settings.suppress_tokens), job)]
    return sequence_biases(job) | dict.fromkeys(banned, -math.inf)


def _known(tokens: Iterable[int], job: GenerateCall) -> list[int]:
    """Scripts switch an end token off with -1, and class defaults lie outside small vocabularies."""
    return [token for token in tokens if 0 <= token < job.vocabulary]


def _sampling(job: GenerateCall) -> Sampling:
    settings = job.settings
    penalty = float(settings.repetition_penalty or 1)
    if not settings.do_sample:
        return Sampling(repetition_penalty=penalty)
    top_k = settings.top_k or 0
    return Sampling(
        temperature=max(float(settings.temperature or 1), COLDEST),
        top_k=top_k if top_k < job.vocabulary else 0,
        top_p=1.0 if settings.top_p is None else min(float(settings.top_p), 1.0),
        min_p=float(settings.min_p or 0),
        typical_p=1.0 if settings.typical_p is None else min(float(settings.typical_p), 1.0),
        repetition_penalty=penalty,
    )
