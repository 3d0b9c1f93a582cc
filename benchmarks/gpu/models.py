"""Real models' shapes with random weights, which are made on the device, so nothing is downloaded."""

import zlib
from dataclasses import dataclass, field
from typing import Any

import torch

from unstall.ir.spec import (
    Alibi,
    Attention,
    Embedding,
    GatedMlp,
    Head,
    LayerSpec,
    ModelSpec,
    Norm,
    PlainMlp,
    Rotary,
    Wiring,
)
from unstall.passes.lower import weight_shapes


@dataclass(frozen=True)
class Subject:
    spec: ModelSpec
    config: dict[str, Any] = field(default_factory=dict)  # the same model, for transformers
    batch: int = 1


def _rotary(size: int) -> Rotary:
    return Rotary(tuple(10000 ** (-i / size) for i in range(0, size, 2)))


def llama(vocabulary: int, width: int, layers: int, heads: int, kv_heads: int, hidden: int, tied: bool) -> Subject:
    size, norm = width // heads, Norm("rms", 1e-6)
    attention = Attention(heads, kv_heads, size, size**-0.5, _rotary(size))
    layer = LayerSpec(Wiring.PRE_NORM, norm, attention, GatedMlp(hidden, "silu"))
    config = {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": hidden,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": tied,
    }
    return Subject(ModelSpec(vocabulary, width, 4096, Embedding(), (layer,) * layers, norm, Head(tied)), config)


def replit(vocabulary: int, width: int, layers: int, heads: int) -> Subject:
    size, norm = width // heads, Norm("layer", 1e-5)
    slopes = Alibi(tuple(2 ** (-8 * (head + 1) / heads) for head in range(heads)))
    layer = LayerSpec(
        Wiring.PRE_NORM, norm, Attention(heads, heads, size, size**-0.5, slopes), PlainMlp(4 * width, "gelu")
    )
    config = {"model_type": "mpt", "vocab_size": vocabulary, "d_model": width, "n_layers": layers, "n_heads": heads}
    return Subject(ModelSpec(vocabulary, width, 2048, Embedding(), (layer,) * layers, norm, Head(True)), config)


def starcoder(vocabulary: int, width: int, layers: int, heads: int) -> Subject:
    size, norm = width // heads, Norm("layer", 1e-5, bias=True)
    attention = Attention(heads, 1, size, size**-0.5, qkv_bias=True, out_bias=True)
    layer = LayerSpec(Wiring.PRE_NORM, norm, attention, PlainMlp(4 * width, "gelu_tanh", bias=True))
    spec = ModelSpec(vocabulary, width, 8192, Embedding(learned_positions=True), (layer,) * layers, norm, Head(True))
    config = {
        "model_type": "gpt_bigcode",
        "vocab_size": vocabulary,
        "n_embd": width,
        "n_layer": layers,
        "n_head": heads,
        "n_positions": 8192,
    }
    return Subject(spec, config, batch=4)


def falcon(vocabulary: int, width: int, layers: int, heads: int) -> Subject:
    size, norm = width // heads, Norm("layer", 1e-5, bias=True)
    layer = LayerSpec(
        Wiring.PARALLEL, norm, Attention(heads, 1, size, size**-0.5, _rotary(size)), PlainMlp(4 * width, "gelu")
    )
    config = {
        "model_type": "falcon",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }
    return Subject(ModelSpec(vocabulary, width, 2048, Embedding(), (layer,) * layers, norm, Head(True)), config)


REAL = {
    "Llama-8B": llama(128256, 4096, 32, 32, 8, 14336, tied=False),
    "Llama-7B": llama(32000, 4096, 32, 32, 32, 11008, tied=False),
    "StarCoder-15B": starcoder(49152, 6144, 40, 48),
    "Falcon-7B": falcon(65024, 4544, 32, 71),
    "Replit-3B": replit(32768, 2560, 32, 32),
    "Llama-1B": llama(128256, 2048, 16, 32, 8, 8192, tied=True),
}
TOY = {
    "Llama-8B": llama(256, 64, 1, 4, 2, 96, tied=False),
    "Llama-7B": llama(256, 64, 1, 2, 2, 96, tied=False),
    "StarCoder-15B": starcoder(256, 64, 1, 2),
    "Falcon-7B": falcon(256, 48, 1, 3),
    "Replit-3B": replit(256, 40, 1, 2),
    "Llama-1B": llama(256, 64, 1, 4, 2, 96, tied=True),
}


@dataclass(frozen=True)
class RandomSource:
    """Scaled so that activations stay near 1, as a GPU draws less power, and can run faster, on zeros or NaN."""

    name: str
    shape: tuple[int, ...]
    device: str

    def read(self, start: int, stop: int) -> torch.Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(f"{self.name} {start}".encode()))
        noise = torch.randn(stop - start, *self.shape[1:], device=self.device, generator=generator)
        if len(self.shape) == 2:
            return noise.mul_(self.shape[1] ** -0.5)
        return 0.1 * noise + (not self.name.endswith(".bias"))

    def release(self) -> None:
        """Nothing is held."""


def random_weights(spec: ModelSpec, device: str) -> dict[str, RandomSource]:
    return {name: RandomSource(name, shape, device) for name, shape in weight_shapes(spec).items()}
