import gc
import io
import itertools
import math
import re
import sqlite3
import sys
import threading
import weakref
from types import SimpleNamespace

import pytest

import unstall
from unstall.api import feeding
from unstall.core import progress
from unstall.model import runtime_of

CHAT = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "the llama"}]
SHORT = {"max_new_tokens": 3, "ignore_eos": True}


def in_engine(model):
    return len(runtime_of(model).loop.scheduler.sequences)


def width(model):
    return runtime_of(model).backend.limits.step_draws


def test_each_item_equals_its_own_call_and_short_ones_come_first(model):
    shared = {"max_new_tokens": 20, "temperature": 0.9, "seed": 5}
    items = [
        ("the hill", {"max_new_tokens": 60, "ignore_eos": True}),
        ("a llama", {}),
        (CHAT, {"choices": ["tea", "hill"]}),
        ([5, 6], {"seed": 6, "logprobs": 2}),
        ("a llama", {"stop": model.generate("a llama", **shared).text[-1]}),
    ]
    given = [items[0], "a llama", list(items[2]), *items[3:], tuple(CHAT), (5, 6), ("a", None)]
    items += [(CHAT, {}), ([5, 6], {}), ("a", {})]
    results = list(model.generate_each(given, **shared))
    assert results[-1][0] == 0
    assert sorted(index for index, _ in results) == list(range(len(items)))
    for index, got in results:
        alone = model.generate(items[index][0], **shared | items[index][1])
        assert (got.text, got.token_ids, got.logprobs) == (alone.text, alone.token_ids, alone.logprobs)


def test_a_bad_item_gives_its_error_and_the_rest_go_on(model):
    banned = {"logit_bias": dict.fromkeys(range(320), -math.inf)}  # fails only as it runs
    bad = [None, math.nan, [5] * 2000, ("a", {"temprature": 1}), ("a", {1: 2}), {"prompt": "a"}, ("a", banned)]
    results = dict(model.generate_each([item for each in bad for item in (each, "a")], **SHORT))
    assert all(isinstance(results[index], unstall.UnstallError) for index in range(0, 14, 2))
    assert {results[index].text for index in range(1, 14, 2)} == {model.generate("a", **SHORT).text}
    assert "Did you mean 'temperature'" in str(results[6])
    assert "No token could be drawn" in str(results[12])


def test_what_is_wrong_with_the_whole_call_is_refused_at_once(model):
    for prompts, options in (("text", {}), (5, {}), (["a"], {"top_p": 7}), (["a"], {"progress": "yes"})):
        with pytest.raises(ValueError, match=r"list of prompts|top_p|progress"):
            model.generate_each(prompts, **options)
    assert list(model.generate_each([])) == []


def test_a_failure_of_the_model_is_raised_and_is_no_items_error(model, monkeypatch):
    def lost(step):
        raise unstall.UnstallError("A worker was lost.")

    monkeypatch.setattr(runtime_of(model).backend, "submit", lost)
    with pytest.raises(unstall.UnstallError, match="worker was lost"):
        next(model.generate_each(["a", "b"]))
    assert in_engine(model) == 0


@pytest.mark.parametrize("item", ["a llama", None])
def test_an_endless_iterable_is_read_only_a_step_ahead_and_nothing_is_kept(model, item):
    taken = itertools.count()
    results = model.generate_each((item for _ in taken), **SHORT)
    assert len(list(itertools.islice(results, 1000))) == 1000
    assert next(taken) <= 1000 + width(model)
    kinds = (feeding.Sequence, feeding.Reader)
    assert sum(type(each) in kinds for each in gc.get_objects()) <= 4 * width(model)
    results.close()
    assert in_engine(model) == 0


def test_it_takes_no_more_steps_than_generate_batch(model):
    loop, steps = runtime_of(model).loop, []
    for run in (model.generate_batch, model.generate_each):
        before = loop.steps
        list(run([[5, index % 300, index // 300] for index in range(600)], **SHORT))
        steps.append(loop.steps - before)
    assert steps[1] <= steps[0]


def test_a_slow_iterable_holds_back_no_result(model, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(feeding, "time", clock)
    monkeypatch.setattr(feeding, "_PATIENCE_SECONDS", 0.1)

    def slow():
        while True:
            clock.now += 1
            yield "a"

    assert [clock.now for _ in itertools.islice(model.generate_each(slow(), **SHORT), 3)] == [1, 2, 3]


def test_an_iterable_that_raises_loses_none_of_its_items(model):
    def failing():
        yield from "abc"
        raise OSError("the database went away")

    indices = []
    with pytest.raises(OSError, match="went away"):
        for index, _ in model.generate_each(failing(), **SHORT):
            indices.append(index)
    assert sorted(indices) == [0, 1, 2]


def test_ctrl_c_or_dropping_the_iterator_cancels_what_runs(model):
    def interrupted():
        yield from [("a", SHORT), *["b"] * width(model)]
        raise KeyboardInterrupt

    long = {"max_new_tokens": 500, "ignore_eos": True}
    results = model.generate_each(interrupted(), **long)
    next(results)
    assert in_engine(model) > 0
    del results
    assert in_engine(model) == 0
    with pytest.raises(KeyboardInterrupt):
        list(model.generate_each(itertools.chain([("c", SHORT)] * 2, interrupted()), **long | {"max_new_tokens": 30}))
    assert in_engine(model) == 0


def test_a_cursor_may_feed_it_and_the_model_may_be_used_on_both_sides(model):
    database = sqlite3.connect(":memory:")
    drafts = model.generate_each((text for (text,) in database.execute("VALUES ('a'), ('the')")), **SHORT)
    for _, result in model.generate_each((draft.token_ids for _, draft in drafts), **SHORT):
        assert len(model.generate(result.token_ids, **SHORT).token_ids) == 3
    database.close()


def test_closing_the_model_ends_it_and_a_kept_error_keeps_no_model(folder):
    model = unstall.load(folder, device="cpu", threads=1)
    results = model.generate_each(itertools.repeat(None))
    _, error = next(results)
    model.close()
    with pytest.raises(unstall.UnstallError, match="closed"):
        list(results)
    runtime = weakref.ref(runtime_of(model))
    del model, results
    gc.collect()
    assert runtime() is None and error


def test_prompts_that_start_together_compute_what_they_share_once(model):
    prompts = [[7 + group] * 96 + [20 + question] for group in range(4) for question in range(5)]
    results = model.generate_batch(prompts, **SHORT)
    assert sum(result.timings.cached_tokens for result in results) >= 4 * 4 * 96 - 32  # a step may end inside a page


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("method", ["generate_batch", "generate_each"])
@pytest.mark.parametrize(
    ("place", "wanted", "is_long", "is_shown"),
    [
        ("log", True, False, True),
        ("log", None, True, False),
        ("terminal", None, True, True),
        ("terminal", None, False, False),
        ("terminal", False, True, False),
        ("notebook", None, True, True),
    ],
)
def test_who_sees_a_progress_bar(model, monkeypatch, method, place, wanted, is_long, is_shown):
    screen = Terminal() if place == "terminal" else io.StringIO()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(sys, "stdout", screen)
    monkeypatch.setattr(progress, "LONG_JOB_SECONDS", 0 if is_long else 1000)
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1)))
    threads = set(threading.enumerate())
    assert len(list(getattr(model, method)(["a", "b", "c"], progress=wanted, **SHORT))) == 3
    assert bool(re.search(r"3/3 .* tokens/s", screen.getvalue())) == bool(screen.getvalue()) == is_shown
    assert set(threading.enumerate()) <= threads


def test_the_bar_leaves_its_line_to_what_the_loop_prints(folder, monkeypatch):
    model = unstall.load(folder, device="cpu", threads=1, draft=None)  # a draft could let the second finish first
    screen = Terminal()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(sys, "stdout", screen)
    with model:
        for index, _ in model.generate_each(iter("ab"), progress=True, **SHORT):
            print("result", index)
    assert [line.split("\r")[-1] for line in screen.getvalue().split("\n")[:2]] == ["result 0", "result 1"]
