"""`Model.embed` against sentence-transformers, on the same model and texts. Install that package first."""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

import unstall
from benchmarks.report import ROOT, TARGET_COLUMNS, Report, table, target
from benchmarks.turns import BestSetting, Ratio, take_turns

WORDS = (Path(__file__).parent / "cpu" / "texts" / "prose.txt").read_text(encoding="utf-8").split()
JOBS = {"Queries": (48, range(6, 15)), "Passages": (12, range(60, 140))}  # how many texts, and their words
PEER = "sentence-transformers"
THEIR_BATCHES = [{"batch_size": 32}, {"batch_size": 4}]  # its default, and one that needs less padding
REST_SECONDS = 0.25  # for the last engine's threads to stop spinning


def texts_for(job: str, turn: int) -> list[str]:
    """The same for every engine, and new in each turn."""
    count, lengths = JOBS[job]
    rng = random.Random(f"{job} {turn}")
    starts = rng.sample(range(len(WORDS) - lengths.stop), count)
    return [" ".join(WORDS[start : start + rng.choice(lengths)]) for start in starts]


def load_theirs(name: str, threads: int, dtype: str, pooling: str) -> Callable[..., np.ndarray]:
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    torch.set_num_threads(threads)
    # Plain text, or it would wrap each in the chat template, and read more tokens than we do.
    plain = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    body = Transformer(
        name, model_kwargs={"dtype": dtype}, modality_config=plain, module_output_name="token_embeddings"
    )
    pool = Pooling(body.get_embedding_dimension(), "lasttoken" if pooling == "last" else pooling)
    return partial(SentenceTransformer(modules=[body, pool], device="cpu").encode, normalize_embeddings=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pooling", default="mean", choices=("mean", "last"))
    parser.add_argument("--their-dtype", default="float32", help="bfloat16 is quicker where the processor has it")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--output", type=Path, default=ROOT / "results" / "embeddings")
    arguments = parser.parse_args()

    report = Report(arguments.output, arguments.threads, arguments.turns)
    theirs = load_theirs(arguments.model, arguments.threads, arguments.their_dtype, arguments.pooling)
    ours = unstall.load(arguments.model, device="cpu", quantize="int8", threads=arguments.threads, prefix_cache=False)
    engines = {
        "unstall": partial(ours.embed, pooling=arguments.pooling, normalize=True),
        PEER: theirs,
    }
    vectors: dict[tuple[str, str], np.ndarray] = {}  # of the latest turn

    def tokens_a_second(job: str, name: str, turn: int, **settings: int) -> float:
        texts = texts_for(job, turn)
        time.sleep(REST_SECONDS)
        start = time.perf_counter()
        vectors[job, name] = engines[name](texts, **settings)
        seconds = time.perf_counter() - start
        return sum(len(ours.tokenize(text)) for text in texts) / seconds

    for embed in engines.values():
        embed(texts_for("Queries", -1)[:8])
    rows, targets = [], []
    for job in JOBS:
        peer = BestSetting(partial(tokens_a_second, job, PEER), THEIR_BATCHES, patience=2)
        entrants = {"unstall": partial(tokens_a_second, job, "unstall"), PEER: peer}
        figures, _ = take_turns(entrants, arguments.turns, partial(report.record, job))
        ratio = Ratio.of(figures["unstall"], figures[PEER])
        cosines = (vectors[job, "unstall"] * vectors[job, PEER]).sum(1)
        speeds = (f"{statistics.median(figures[name]):,.0f}" for name in engines)
        count, lengths = JOBS[job]
        rows.append((f"{count} of {lengths[0]} to {lengths[-1]} words", *speeds, ratio, f"{cosines.min():.4f}"))
        targets.append(target(f"{job}, over {PEER}", ratio, 2))
    report.section(
        "Embeddings",
        f"{arguments.model} with {arguments.pooling} pooling, at `int8`. {PEER} {version(PEER)} runs it in "
        f"{arguments.their_dtype}, at the better of two batch sizes.",
        table(("Texts", "unstall", PEER, "Ratio", "Least cosine"), rows),
        table(TARGET_COLUMNS, targets),
    )


if __name__ == "__main__":
    main()
