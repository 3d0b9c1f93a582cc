"""Makes an importance matrix for llama.cpp's quantiser: `python -m benchmarks.cpu.imatrix CHECKPOINT OUT.npz`.

Most GGUF files that people download were made with one. It holds what llama-imatrix records, the mean square of each
input of each layer's matrices, and is measured in transformers, which saves building that program.
"""

import inspect
import sys
import textwrap
from collections import defaultdict
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENS, CHUNK = 1024, 512  # of each text, and in a sequence
GGUF_NAMES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def texts() -> list[str]:
    """Prose and code that take no part in measuring quality."""
    return [" ".join(topics["execmodel"].split()), inspect.getsource(textwrap)]


def measure(checkpoint: str) -> dict[str, np.ndarray]:
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32).model
    squares = defaultdict(list)

    def record(name: str, module: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        squares[name].append(inputs[0][0].square().mean(0))

    for index, layer in enumerate(model.layers):
        for module, name in GGUF_NAMES.items():
            layer.get_submodule(module).register_forward_pre_hook(partial(record, f"blk.{index}.{name}.weight"))
    with torch.no_grad():
        for text in texts():
            for ids in torch.tensor(tokenizer.encode(text)[:TOKENS]).split(CHUNK):
                model(ids[None])
    return {name: torch.stack(means).mean(0).numpy() for name, means in squares.items()}


if __name__ == "__main__":
    np.savez(sys.argv[2], **measure(sys.argv[1]))
