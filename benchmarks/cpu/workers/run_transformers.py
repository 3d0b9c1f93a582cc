"""transformers' `generate`, plain or with bitsandbytes."""

import os
from importlib.metadata import version

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from benchmarks.cpu.workers import Stopwatch


class Streamer:
    def __init__(self):
        self.watch = Stopwatch()
        self.seen_prompt = False

    def put(self, _tokens):
        if self.seen_prompt:
            self.watch.token()
        self.seen_prompt = True

    def end(self):
        pass


class Engine:
    def __init__(self, path, precision, threads):
        torch.set_num_threads(threads)
        # Without the instructions for it, torch multiplies bfloat16 far more slowly than float32.
        best = torch.bfloat16 if torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32
        if precision == "NF4":
            config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=best)
            options = {"dtype": best, "quantization_config": config, "device_map": "cpu"}
        elif precision == "8-bit":
            config = BitsAndBytesConfig(load_in_8bit=True)
            options = {"dtype": best, "quantization_config": config, "device_map": "cpu"}
        elif path.endswith(".gguf"):
            path, file = os.path.split(path)
            options = {"dtype": torch.float32, "gguf_file": file}
        else:
            options = {"dtype": getattr(torch, precision)}
        self.model = AutoModelForCausalLM.from_pretrained(path, **options)

    def about(self):
        scales = (getattr(weight, "quant_state", None) for weight in self.model.parameters())
        return {
            "version": f"{version('transformers')}, torch {version('torch')}, bitsandbytes {version('bitsandbytes')}",
            "weight_bytes": self.model.get_memory_footprint() + sum(s.absmax.nbytes for s in scales if s is not None),
        }

    @torch.inference_mode()
    def generate(self, ids, count):
        prompt = torch.tensor([ids])
        options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "eos_token_id": None}
        self.model.generate(prompt, max_new_tokens=count, streamer=(streamer := Streamer()), **options)
        return streamer.watch.read(count)

    @torch.inference_mode()
    def logits(self, ids):
        return self.model(torch.tensor([ids])).logits[0].float().numpy()
