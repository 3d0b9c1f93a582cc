import pytest

from benchmarks.turns import BestSetting, Ratio, Unavailable, fresh_ids, take_turns


def test_every_other_turn_runs_backwards():
    calls = []
    entrants = {"a": lambda turn: turn, "b": lambda turn: 10 * turn}
    figures, failures = take_turns(entrants, 3, lambda *call: calls.append(call))
    assert [name for name, _, _ in calls] == list("abbaab")
    assert (figures, failures) == ({"a": [0, 1, 2], "b": [0, 10, 20]}, {})


def test_an_entrant_that_fails_loses_its_figures_and_the_rest_go_on():
    def fails_later(turn):
        if turn:
            raise Unavailable("out of memory")
        return 99

    assert take_turns({"a": fails_later, "b": lambda turn: turn}, 3) == ({"b": [0, 1, 2]}, {"a": "out of memory"})


def test_ratios_are_taken_within_turns():
    assert Ratio.of([2, 30, 40], [1, 30, 10]) == Ratio(2, 1, 4)  # the ratio of the medians would be 3
    assert Ratio.of([1], None) is None


@pytest.mark.parametrize(("patience", "tried"), [(60, [1, 3, 2, 1, 3, 2]), (-1, [1, 3, 2, 3])])
def test_the_best_setting_counts_and_costly_losers_are_dropped(patience, tried):
    calls = []

    def run(_turn, speed):
        calls.append(speed)
        return speed

    entrant = BestSetting(run, [{"speed": 1}, {"speed": 3}, {"speed": 2}], patience)
    assert [entrant(0), entrant(1)] == [3, 3]
    assert (calls, entrant.winner) == (tried, {"speed": 3})


def test_ids_are_shared_within_a_turn_and_fresh_between_turns():
    assert fresh_ids(8, "prefill", 0) == fresh_ids(8, "prefill", 0)
    assert len({fresh_ids(8, purpose, turn)[0] for purpose in ("prefill", "decode") for turn in range(5)}) == 10


def test_a_settled_entrant_keeps_its_first_figure_and_takes_no_more_turns():
    entrants = {"a": lambda turn: 10 + turn, "b": lambda turn: 2}
    figures, _ = take_turns(entrants, 3, settled=lambda name, figures: figures[name][0] < 5)
    assert figures == {"a": [10, 11, 12], "b": [2]}
    assert Ratio.of(figures["a"], figures["b"]).median == 5
