"""Published models' shapes with random weights, which time as the trained ones do and need no download.

python -m benchmarks.cpu.shapes NAME FOLDER
"""

import sys
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Published:
    config: dict[str, Any]
    prefill: float  # the least ratios of our speed to llama.cpp's that are wanted
    decode: float
    converter_options: tuple[str, ...] = ()
    writer: tuple[str, str] | None = (
        None  # in place of a config: a module that writes the file, and a vocabulary for it
    )


_QWEN3_5_SMALL = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
    "tie_word_embeddings": True,
}

SHAPES = {
    "Qwen3.5-0.8B": Published(_QWEN3_5_SMALL, prefill=2, decode=1.5, converter_options=("--no-mtp",)),
    "Gemma4-E2B": Published({}, prefill=1, decode=1, writer=("random_gemma4", "ggml-vocab-gemma-4.gguf")),
    "Qwen3-30B-A3B": Published({}, prefill=2, decode=1.3, writer=("random_qwen3_moe", "ggml-vocab-qwen2.gguf")),
}


def write_checkpoint(name: str, folder: str) -> None:
    """Without a tokenizer."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SHAPES[name].config)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


if __name__ == "__main__":
    write_checkpoint(*sys.argv[1:])
