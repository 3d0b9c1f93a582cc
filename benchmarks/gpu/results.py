"""The report, from whatever the stages have written so far."""

from typing import Any

from benchmarks.report import TARGET_COLUMNS, table, target

Figures = dict[str, Any]


def render(entries: list[Figures]) -> str:
    timed = {(entry["model"], entry["engine"]): entry for entry in entries if "step_ms" in entry}

    def speedup(model: str, engine: str, over: str) -> float | None:
        ours, theirs = timed.get((model, engine)), timed.get((model, over))
        return ours and theirs and theirs["step_ms"] / ours["step_ms"]

    def share(model: str, engine: str) -> float | None:
        entry = timed.get((model, engine), {})
        return entry["bytes"] / entry["step_ms"] * 1000 / entry["bandwidth"] if "bytes" in entry else None

    speeds = [
        (
            model,
            entry["batch"],
            engine,
            f"{entry['step_ms']:.2f}",
            f"{1000 * entry['batch'] / entry['step_ms']:,.0f}",
            _shown(share(model, engine), "{:.0%}"),
            _shown(speedup(model, engine, "transformers"), "{:.1f}x"),
            _shown(entry.get("prefill"), "{:,.0f}"),
        )
        for (model, engine), entry in timed.items()
    ]
    loads = {engine: entry["loads"] for (_, engine), entry in timed.items() if "loads" in entry}
    targets = [
        *(
            target(f"Llama-7B {engine}, share of copy bandwidth", share("Llama-7B", engine), least, form="{:.0%}")
            for engine, least in (("bfloat16", 0.78), ("int8", 0.68), ("int4", 0.50))
        ),
        target("Llama-7B over compiled transformers", speedup("Llama-7B", "bfloat16", "transformers, compiled"), 1.15),
        target("StarCoder-15B at batch 4, int8 over bfloat16", speedup("StarCoder-15B", "int8", "bfloat16"), 1.5),
    ]
    machines = {f"{e['gpu']}; {e['software']}": e["bandwidth"] for e in reversed(timed.values())}
    columns = ("Model", "Batch", "Engine", "ms a step", "Tokens/s", "Of bandwidth", "Over transformers", "Prefill/s")
    paragraphs = [
        "# GPU benchmark",
        *(f"{machine}; copy bandwidth {bandwidth / 1e9:,.0f} GB/s." for machine, bandwidth in machines.items()),
        table(("Stage", "Outcome"), [(entry["stage"], entry["outcome"]) for entry in entries if "outcome" in entry]),
        table(TARGET_COLUMNS, targets),
        table(columns, speeds),
        *dict.fromkeys(f"{e['model']}, {e['engine']}: {note}" for e in entries for note in e.get("notes", ())),
    ]
    if loads:
        rows = [(engine, *(_shown(ms, "{:.2f}") for ms in figures.values())) for engine, figures in loads.items()]
        paragraphs.append(table(("Llama-7B, ms a step", *next(iter(loads.values()))), rows))
    return "\n\n".join(paragraphs) + "\n"


def _shown(value: float | None, form: str) -> str | None:
    return None if value is None else form.format(value)
