"""What the speculation stage asks. No request comes twice, and the drafts' constants were fitted to other ones."""

from typing import Any

TURNS = 5  # that have prompts of their own
EDIT = "{}. Reply with the whole of the code and nothing else.\n\n```python\n{}\n```"
QUESTIONS = {
    "chat": [
        "Why do the seasons change?",
        "I have a job interview tomorrow and I am nervous. How should I prepare?",
        "What is the difference between a virus and a bacterium?",
        "Plan a weekend in Lisbon for someone who likes food and history.",
        "Explain inflation to a twelve-year-old.",
    ],
    "prose": [
        "Write the opening of a novel about a lighthouse keeper.",
        "Describe a street market at dawn.",
        "Write an essay on why people keep diaries.",
        "Tell the history of the bicycle.",
        "Write a letter to a friend who has moved abroad.",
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

AGENT = "You maintain a Python repository. Use the tools to do what the user asks."
# Three for each turn. The tools and the form of a call come again and again, but the arguments are always new.
ERRANDS = [
    "Show me lines 10 to 40 of src/billing/invoice.py.",
    "Where is parse_date used under src/reports?",
    "Run tests/test_invoice.py, and stop at the first failure.",
    "Look for TODO under src/billing.",
    "Run everything in tests/test_export.py, even if some fail.",
    "I need the first 25 lines of src/reports/monthly.py.",
    "Does tests/test_login.py pass? Stop at the first failure.",
    "Open src/auth/session.py at lines 100 to 160.",
    "Find SECRET_KEY under src/auth.",
    "What is on lines 5 to 12 of setup.cfg?",
    "Search docs for the word deprecated.",
    "Run tests/test_cache.py to the end.",
    "Which files under src/storage mention retry_count?",
    "Try tests/test_upload.py, stopping at the first failure.",
    "Read src/storage/bucket.py from line 60 to line 90.",
]


def _tool(name: str, description: str, **types: str) -> dict[str, Any]:
    properties = {parameter: {"type": kind} for parameter, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    _tool("read_file", "Reads some lines of a file.", path="string", first_line="integer", last_line="integer"),
    _tool("search_code", "Finds a pattern in a folder's files.", pattern="string", folder="string"),
    _tool("run_tests", "Runs a file of tests.", path="string", stop_at_first_failure="boolean"),
]


def requests(kind: str, turn: int) -> list[dict[str, Any]]:
    """The arguments of each of a turn's calls to `generate`."""
    if kind != "agent":
        return [{"prompt": [{"role": "user", "content": QUESTIONS[kind][turn]}]}]
    system = {"role": "system", "content": AGENT}
    errands = ERRANDS[3 * turn : 3 * turn + 3]
    return [{"prompt": [system, {"role": "user", "content": errand}], "tools": TOOLS} for errand in errands]
