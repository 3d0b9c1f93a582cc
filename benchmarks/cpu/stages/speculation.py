"""The 1.7B at `int4` with no draft, with the 135M drafting and with lookup. Each turn has its own prompts.

The 135M itself gets only prose: its steps are the shortest, so a search that finds nothing costs it the most.
"""

from functools import partial
from statistics import median

from benchmarks.cpu.bench import INT4, Bench, list_failures
from benchmarks.cpu.prepare import checkpoint
from benchmarks.cpu.speculation_prompts import TURNS, requests
from benchmarks.cpu.stages.prefill import OVER_BEFORE
from benchmarks.cpu.worker import Worker
from benchmarks.report import TARGET_COLUMNS, table, target
from benchmarks.turns import Ratio

NEW_TOKENS = 128
# The least speed-up wanted from each draft on each kind of prompt.
TARGETS = {
    "chat": {"135M": 1.7},
    "prose": {"lookup": 0.98},
    "code": {"135M": 1.5, "lookup": 0.98},
    "editing": {"lookup": 2},
    "agent": {"lookup": 2},
}
TO_BEAT_BEFORE = ("chat", "editing", "agent")
NO_DRAFT, BEFORE = "no draft", ", the build before"
GREEDY, SAMPLED = {"temperature": 0}, {"temperature": 0.8, "seed": 1}
COLUMNS = ("Prompts", "Draft", "Tokens a second", "Accepted", "Decode over no draft", "Prompt included")


def run(bench: Bench, model: str) -> None:
    kinds = {kind: _entrants(bench, kind) for kind in bench.prompts or TARGETS if model != "135M" or kind == "prose"}
    if not kinds:
        return
    starters = {name: partial(_start, bench, model, name) for names in kinds.values() for name in names}
    rows, checks, same, sampled_same = [], [], [], []
    with bench.running(starters) as (workers, failures):

        def reply(name: str, kind: str, turn: int, options: dict = GREEDY) -> dict:
            # A prompt that comes again must not be answered from its earlier reply.
            if turn % TURNS == 0 and BEFORE not in name:
                workers[name].call("forget")
                if (kind, name) == ("prose", "lookup"):  # where a search that finds nothing takes longest
                    workers[name].call("fill_reply_memory")
            # An end token is obeyed: text forced past it repeats itself, which would flatter any draft.
            limit = bench.tokens(NEW_TOKENS)
            return workers[name].call("chat", requests=requests(kind, turn % TURNS), max_new_tokens=limit, **options)

        for kind, names in kinds.items():
            entrants = {name: partial(reply, name, kind) for name in names if name in workers}
            replies = bench.in_turns(f"speculation {kind}", entrants, failures)
            checks += _checks(kind, replies)
            plain = replies.pop(NO_DRAFT, [])
            for name, drafted in replies.items() if plain else ():
                same += [a == b for a, b in zip(_each(drafted, "tokens"), _each(plain, "tokens"), strict=True)]
                accepted = f"{sum(_each(drafted, 'accepted'))} of {sum(_each(drafted, 'drafted'))}"
                ratios = (_ratio(drafted, plain, key) for key in ("decode", "overall"))
                rows.append((kind, name, f"{median(_each(drafted, 'decode')):.1f}", accepted, *ratios))
        if not failures:
            sampled = {name: reply(name, "editing", 0, SAMPLED)["tokens"] for name in workers if BEFORE not in name}
            sampled_same = [tokens == sampled[NO_DRAFT] for name, tokens in sampled.items() if name != NO_DRAFT]
    for name, matches in (("greedy", same), ("sampled", sampled_same)):
        share = sum(matches) / len(matches) if matches else None
        checks.append(target(f"{name} replies identical to those with no draft", share, 1, form="{:.0%}"))
    bench.report.section(
        f"{model}: speculation", table(COLUMNS, rows), table(TARGET_COLUMNS, checks), list_failures(failures)
    )


def _entrants(bench: Bench, kind: str) -> list[str]:
    first, *others = TARGETS[kind]
    return [*([first + BEFORE] if bench.before and kind in TO_BEAT_BEFORE else []), first, NO_DRAFT, *others]


def _start(bench: Bench, model: str, name: str) -> Worker:
    draft = name.removesuffix(BEFORE)
    option = str(checkpoint(draft)) if draft == "135M" else None if draft == NO_DRAFT else draft
    return bench.start(model, INT4, bench.before if BEFORE in name else None, draft=option, prefix_cache=True)


def _checks(kind: str, replies: dict[str, list[dict]]) -> list:
    checks = []
    for draft, limit in TARGETS[kind].items():
        ours, plain, before = (replies.get(name, []) for name in (draft, NO_DRAFT, draft + BEFORE))
        title = f"decode on {kind} prompts: {draft} over"
        checks.append(target(f"{title} no draft", _ratio(ours, plain), limit))
        if (already := _ratio(before, plain)) and already.median >= limit:
            checks.append(target(f"{title} the build before", _ratio(ours, before), OVER_BEFORE))
    return checks


def _ratio(ours: list[dict], theirs: list[dict], key: str = "decode") -> Ratio | None:
    return Ratio.of(_each(ours, key), _each(theirs, key))


def _each(replies: list[dict], key: str) -> list:
    return [reply[key] for reply in replies]
