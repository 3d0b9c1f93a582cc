"""What UNSTALL_INT8_PREFILL=1 costs in quality. It needs no GPU: the plain ops round as the kernels do."""

import argparse
import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import unstall
from benchmarks.cpu.prepare import checkpoint
from benchmarks.cpu.quality import TOKENS, mean_divergence, texts
from benchmarks.report import ROOT, Report, table
from unstall.engine.sequence import Request
from unstall.model import runtime_of


def logits(model: str, quantize: str | None, int8_prefill: bool) -> list[np.ndarray]:
    """For each text. They come from hidden states, as a step that gave logits for every token would be short."""
    with patch.dict(os.environ, UNSTALL_INT8_PREFILL=str(int8_prefill)):
        loaded = unstall.load(checkpoint(model), backend="torch", dtype="float32", quantize=quantize, device="cpu")
    with loaded:
        runtime, results = runtime_of(loaded), []
        state = runtime.backend.state
        program = state.config.program
        head = state.matrices[program.ops[-1].weight.name].decode(slice(None), torch.float32).numpy()
        for text in texts().values():
            request = Request(loaded.tokenize(text)[:TOKENS], 0, depths=(len(program.spec.layers),))
            with runtime.submission(every_token=True) as submission:
                submission.start([request])
                drawn = [event.drawn for events in submission.bursts() for event in events]
            results.append(np.concatenate([each.hidden[0] for each in drawn if each and each.hidden]) @ head.T)
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="135M", choices=["135M", "1.7B"])
    parser.add_argument("--quantize", nargs="+", default=["int8", "int4"], choices=["int8", "int4"])
    parser.add_argument("--output", type=Path, default=ROOT / "results/int8-prefill")
    arguments = parser.parse_args()
    exact, rows = logits(arguments.model, None, False), []
    for quantize in arguments.quantize:
        usual, rounded = (logits(arguments.model, quantize, switch) for switch in (False, True))
        pairs = (exact, usual), (exact, rounded), (usual, rounded)
        rows.append([arguments.model, quantize, *(f"{max(map(mean_divergence, *pair)):.4f}" for pair in pairs)])
    columns = ["Model", "Weights", "KL from float32", "With 8-bit prefill", "KL between the two"]
    Report(arguments.output, torch.get_num_threads(), turns=1).section("Prefill in 8 bits", table(columns, rows))


if __name__ == "__main__":
    main()
