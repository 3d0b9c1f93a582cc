"""Mistral's tekken.json: control tokens, then byte strings in the order in which they merge."""

import base64
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from unstall.text.pipeline import merges_of, spelled_as_bytes

NAMED_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}

_MOST_CONTROL_TOKENS = 2**17
# Early files do not list theirs.
_EARLY_CONTROL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def tekken_pipeline(content: Mapping[str, Any]) -> tokenizers.Tokenizer:
    config = content["config"]
    listed = {entry["rank"]: entry["token_str"] for entry in content.get("special_tokens") or ()}
    known = listed or dict(enumerate(_EARLY_CONTROL_TOKENS))
    count = config.get("default_num_special_tokens") or len(known)
    if count > _MOST_CONTROL_TOKENS:
        raise ValueError(f"it has {count:,} control tokens, and the limit is {_MOST_CONTROL_TOKENS:,}")
    control = [known.get(rank, f"<SPECIAL_{rank}>") for rank in range(count)]
    size = config.get("default_vocab_size") or count + len(content["vocab"])  # files hold more than their models use
    pieces = [spelled_as_bytes(base64.b64decode(entry["token_bytes"])) for entry in content["vocab"][: size - count]]
    ids = {piece: index for index, piece in enumerate([*control, *pieces])}
    if len(ids) < count + len(pieces):
        raise ValueError("it lists a token twice")
    merges = sorted(merges_of(pieces), key=lambda pair: (ids[pair[0] + pair[1]], ids[pair[0]]))
    pipeline = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    words = pre_tokenizers.Split(tokenizers.Regex(config["pattern"]), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    pipeline.decoder = decoders.ByteLevel()
    pipeline.add_special_tokens([AddedToken(token, special=True) for token in control])
    return pipeline
