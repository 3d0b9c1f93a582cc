"""The 1.7B at `int4` with no draft, with the 135M drafting and with lookup. Each turn has its own prompts."""

from functools import partial
from statistics import median

from benchmarks.cpu.bench import INT4, Bench, list_failures
from benchmarks.cpu.prepare import checkpoint
from benchmarks.report import TARGET_COLUMNS, table, target
from benchmarks.turns import Ratio

NEW_TOKENS = 64
EDIT = "{}. Reply with the whole of the code and nothing else.\n\n```python\n{}\n```"
PROMPTS = {
    "chat": [
        "Why do the seasons change?",
        "I have a job interview tomorrow and I am nervous. How should I prepare?",
        "What is the difference between a virus and a bacterium?",
        "Plan a weekend in Lisbon for someone who likes food and history.",
        "Explain inflation to a twelve-year-old.",
    ],
    "code": [
        "Write a Python function that merges two sorted lists.",
        "Write a Python class for a stack with push, pop and peek.",
        "Write a JavaScript function that counts the words in a string.",
        "Write a C function that reverses a linked list.",
        "Write a Python script that prints the average of a column in a CSV file.",
    ],
    "editing": [
        EDIT.format(
            "Rename `total` to `amount`",
            "def invoice(items, tax_rate):\n    total = 0\n    for item in items:\n        if item.quantity > 0:\n"
            "            total += item.price * item.quantity\n    tax = round(total * tax_rate, 2)\n"
            "    return {'net': total, 'tax': tax, 'gross': total + tax}",
        ),
        EDIT.format(
            "Add type annotations",
            "def search(values, wanted):\n    low, high = 0, len(values)\n    while low < high:\n"
            "        middle = (low + high) // 2\n        if values[middle] < wanted:\n            low = middle + 1\n"
            "        else:\n            high = middle\n    return low",
        ),
        EDIT.format(
            "Change the timeout to 30 seconds",
            "def fetch(session, url, attempts=3):\n    for attempt in range(attempts):\n"
            "        response = session.get(url, timeout=5)\n        if response.status_code == 200:\n"
            "            return response.json()\n        time.sleep(2 ** attempt)\n    raise OSError(url)",
        ),
        EDIT.format(
            "Use `logging.warning` in place of `print`",
            "def read_settings(path):\n    settings = {}\n    for line in open(path):\n        if '=' not in line:\n"
            "            print('skipping', line)\n            continue\n        key, value = line.split('=', 1)\n"
            "        settings[key.strip()] = value.strip()\n    return settings",
        ),
        EDIT.format(
            "Correct the spelling of `ballance`",
            "class Account:\n    def __init__(self, owner):\n        self.owner = owner\n        self.ballance = 0\n\n"
            "    def withdraw(self, amount):\n        if amount > self.ballance:\n"
            "            raise ValueError('not enough money')\n        self.ballance -= amount",
        ),
    ],
}
# The least speed-up wanted from each draft on each kind of prompt.
TARGETS = {
    "chat": {"135M": 1.5, "lookup": 0.97},
    "code": {"135M": 1.5, "lookup": 0.97},
    "editing": {"lookup": 1.5},
}
GREEDY, SAMPLED = {"temperature": 0}, {"temperature": 0.8, "seed": 1}


def run(bench: Bench, model: str) -> None:
    drafts = {"135M": str(checkpoint("135M")), "no draft": None, "lookup": "lookup"}
    starters = {name: partial(bench.start, model, INT4, draft=draft) for name, draft in drafts.items()}
    rows, checks, same = [], [], []
    with bench.running(starters) as (workers, failures):

        def reply(draft: str, kind: str, turn: int) -> dict:
            # An end token is obeyed: text forced past it repeats itself, which would flatter any draft.
            text = PROMPTS[kind][turn % len(PROMPTS[kind])]
            return workers[draft].call("chat", text=text, max_new_tokens=bench.tokens(NEW_TOKENS), **GREEDY)

        for kind, limits in TARGETS.items():
            entrants = {draft: partial(reply, draft, kind) for draft in workers if draft in (*limits, "no draft")}
            replies = bench.in_turns(f"speculation {kind}", entrants, failures)
            plain = replies.get("no draft", [])
            for draft, limit in limits.items():
                drafted = replies.get(draft, [])
                decode, overall = (Ratio.of(_each(drafted, key), _each(plain, key)) for key in ("decode", "overall"))
                checks.append(target(f"decode on {kind} prompts: {draft} over no draft", decode, limit))
                if decode:
                    same += [a == b for a, b in zip(_each(drafted, "tokens"), _each(plain, "tokens"), strict=True)]
                    speeds = (f"{median(_each(side, 'decode')):.1f}" for side in (plain, drafted))
                    accepted = f"{sum(_each(drafted, 'accepted'))} of {sum(_each(drafted, 'drafted'))}"
                    rows.append((kind, draft, *speeds, overall, accepted))
        sampled_same = []
        if not failures:
            job = {"text": PROMPTS["editing"][0], "max_new_tokens": bench.tokens(NEW_TOKENS), **SAMPLED}
            sampled = {draft: worker.call("chat", **job)["tokens"] for draft, worker in workers.items()}
            sampled_same = [sampled[draft] == sampled["no draft"] for draft in ("135M", "lookup")]
    for name, matches in (("greedy", same), ("sampled", sampled_same)):
        share = sum(matches) / len(matches) if matches else None
        checks.append(target(f"{name} replies identical to those with no draft", share, 1, form="{:.0%}"))
    columns = ("Prompts", "Draft", "Decode without", "Decode with", "Speed-up, prompt included", "Drafts accepted")
    bench.report.section(
        f"{model}: speculation", table(columns, rows), table(TARGET_COLUMNS, checks), list_failures(failures)
    )


def _each(replies: list[dict], key: str) -> list:
    return [reply[key] for reply in replies]
