import math
import sys

import numpy as np
import pytest

from benchmarks.cpu import lineup
from benchmarks.cpu.__main__ import parse
from benchmarks.cpu.bench import INT4, Q4_0, decode_speed
from benchmarks.cpu.prepare import Peers
from benchmarks.cpu.quality import mean_divergence
from benchmarks.cpu.stages import compare, startup
from benchmarks.cpu.worker import Worker
from benchmarks.turns import Unavailable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")


@pytest.fixture
def worker(tmp_path):
    with Worker(sys.executable, "tests.benchmarks.toy_engine", tmp_path / "toy.log") as worker:
        worker.call("load", name="toy")
        yield worker


def test_a_worker_keeps_its_engine_and_has_its_own_peak(worker):
    before = worker.peak_memory()
    worker.call("allocate", size=64 << 20)
    assert worker.call("about") == "toy"
    assert worker.peak_memory() - before > 48 << 20


def test_a_crash_is_reported_with_its_reason_from_then_on(worker):
    for method in ("crash", "about"):
        with pytest.raises(Unavailable, match="no room for the weights"):
            worker.call(method)


def test_an_engine_that_spins_while_idle_is_put_out(worker):
    worker.patience = 0.2
    with pytest.raises(Unavailable, match="busy while idle"):
        worker.call("spin")


def test_a_conversion_that_fails_leaves_nothing_and_one_that_works_runs_once(tmp_path, monkeypatch):
    scripts = ["sys.exit('unsupported model')", "pass"]

    def converter(_self, _engine, _model, _precision, target):
        return [sys.executable, "-c", f"import sys; open(sys.argv[1], 'w').close(); {scripts.pop(0)}", target]

    monkeypatch.setattr(Peers, "_converter", converter)
    with pytest.raises(Unavailable, match="unsupported model"):
        Peers(tmp_path).weights("onnx", "135M", "int4")
    assert not list((tmp_path / "models").iterdir())
    for _ in range(2):
        assert Peers(tmp_path).weights("onnx", "135M", "int4").exists()


def test_start_up_ends_at_the_first_byte_of_output(tmp_path):
    script = "import time; time.sleep(0.1); print('Once', flush=True); time.sleep(1000)"
    seconds, peak = startup.first_output([sys.executable, "-c", script], {}, tmp_path / "log")
    assert 0.1 < seconds < 1000 and peak > 0
    with pytest.raises(Unavailable, match="no such model"):
        startup.first_output([sys.executable, "-c", "raise SystemExit('no such model')"], {}, tmp_path / "log")


def test_divergence_is_from_the_reference_and_ignores_a_shift():
    reference, other = np.log([[0.5, 0.5], [0.3, 0.7]]), np.log([[0.9, 0.1], [0.3, 0.7]]) + 1000
    assert mean_divergence(reference, other) == pytest.approx((math.log(5 / 9) + math.log(5)) / 4)


def test_decode_leaves_out_the_prompts_token():
    assert decode_speed((3.0, 5.0), 11) == 5


def test_checks_show_wins_losses_and_gaps():
    results = {
        INT4: compare.Result(prefill=[30], decode=[11], divergence={"prose": 0.1, "code": 0.3}),
        Q4_0: compare.Result(prefill=[10], decode=[10], divergence={"prose": 0.5, "code": 0.5}),
    }
    rows = compare.check("1.7B", ["llama"], [lineup.Pair(INT4, Q4_0, 2.2, 1.2, 0.5)], results)
    assert [(measured, verdict) for _, measured, _, verdict in rows] == [
        ("3.00x", "met"),
        ("1.10x", "**missed**"),
        ("0.40x", "met"),
        (None, "not measured"),
    ]


@pytest.mark.parametrize("model", ["135M", "1.7B"])
def test_every_peer_is_checked_against_ours(model):
    checked = {pair.theirs for stage in ("llama", "peers") for pair in lineup.pairs(stage, model)}
    peers = {contender for contender in lineup.EVERYONE if contender.engine != "unstall"}
    assert checked == peers - set(lineup.WITH_IMATRIX)
    assert set(lineup.WITH_IMATRIX) <= {pair.theirs for pair in lineup.pairs("quality", model)}


@pytest.mark.parametrize("arguments", [["qualty"], ["--turns", "0"], ["--before", "no-such-checkout"]])
def test_bad_options_are_refused(arguments, capsys):
    with pytest.raises(SystemExit):
        parse(arguments)
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("limit", "ours", "theirs", "stops"),
    [(1, 60, 30, True), (1, 40, 30, False), (1, 10, 30, False), (1, 2000, 1000, False), (2.2, 300, 30, False)],
)
def test_only_a_slow_peer_that_we_have_only_to_beat_and_is_far_behind_stops_early(limit, ours, theirs, stops):
    pairs, speeds = [lineup.Pair(INT4, Q4_0, prefill=limit)], {INT4: [ours], Q4_0: [theirs]}
    assert lineup.far_behind(pairs, "prefill", 512, Q4_0, speeds) == stops
    assert not lineup.far_behind(pairs, "prefill", 512, INT4, speeds)
