"""Which thread gets which task, on simulated cores. Ticks are counted, and nothing is timed."""

import random
import shutil
import subprocess

import numpy as np
import pytest

from tests.native.runner.builds import ROOT
from unstall.backends.native import numa

FAST = 10
# A decoding layer's phases, of a model 2,048 wide, and then a head and the sampler.
STEP = [192, 32, 64, 512, 64] * 2 + [1536, 1]


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("builds the simulation")
    folder = tmp_path_factory.mktemp("cores")
    sources = ["tests/native/simulated_cores.cpp", "csrc/pool.cpp", "csrc/shares.cpp", "csrc/os.cpp"]
    as_one = "".join(f'#include "{ROOT / source}"\n' for source in sources)  # which compiles in half the time
    flags = ["-std=c++17", "-D_GLIBCXX_ASSERTIONS", "-pthread", f"-I{ROOT / 'csrc'}"]
    subprocess.run(["c++", *flags, "-xc++", "-", "-o", folder / "cores"], input=as_one, text=True, check=True)
    with subprocess.Popen(folder / "cores", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(command, numbers=()):
            print(command, len(numbers), *numbers, file=process.stdin, flush=True)
            line = process.stdout.readline()
            assert line, "the simulation died; its standard error says why"
            return [int(word) for word in line.split()]

        yield ask


def start(ask, costs, nodes=None, jobs=0):
    """The speeds that it has learned after some steps."""
    ask("nodes", nodes or [len(costs)])
    return go_on(ask, costs, jobs)


def go_on(ask, costs, jobs):
    ask("costs", costs)
    speeds = None
    for _ in range(jobs):
        ask("job", STEP)
        speeds = ask("learn")
    return speeds


def test_equal_cores_keep_equal_shares(ask):
    assert start(ask, [10, 11, 10, 11], jobs=12) == [8] * 4
    go_on(ask, [FAST] * 4, 0)
    assert ask("job", [12]) == [3 * FAST, 0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]


def test_shares_follow_speed_and_stay_in_one_run(ask):
    assert start(ask, [10, 10, 20, 40], jobs=12) == [8, 8, 4, 2]
    for scale in (1, 10, 100):  # dealt one by one, and in proportion
        ticks, *runners = ask("job", [11 * scale])
        assert (ticks, runners) == (40 * scale, np.repeat(range(4), np.array([4, 4, 2, 1]) * scale).tolist())


def test_a_slow_core_takes_no_task_that_others_would_wait_for(ask):
    costs = [10, 10, 40, 40]
    start(ask, costs)
    assert ask("job", [4])[0] == 40
    go_on(ask, costs, 12)
    assert ask("job", [4]) == [20, 0, 0, 1, 1]
    assert ask("job", [1]) == [10, 0]


@pytest.mark.parametrize(("fast", "slow", "cost"), [(8, 16, 25), (4, 4, 30), (4, 4, 50), (6, 8, 20)])
def test_slow_cores_add_their_speed_with_little_stealing(ask, fast, slow, cost):
    """A stolen task is read from the far end of a share, where nothing has been prefetched."""
    costs = [FAST] * fast + [cost] * slow
    start(ask, costs)
    in_equal_shares, (stolen,) = ask("job", STEP)[0], ask("stolen")
    go_on(ask, costs, 10)
    assert ask("job", STEP)[0] <= min(in_equal_shares, 1.06 * sum(STEP) / sum(1 / cost for cost in costs))
    assert ask("stolen")[0] < stolen / 4


def test_speeds_follow_threads_to_other_cores(ask):
    assert start(ask, [10, 40], jobs=12) == [8, 2]
    assert go_on(ask, [40, 10], 14) == [2, 8]
    assert go_on(ask, [10, 10], 6) == [8, 8]


def test_a_thread_that_misses_steps_is_not_taken_for_slow(ask):
    assert start(ask, [10, 0, 10], jobs=5) == [8, 8, 8]


def test_every_task_runs_once_whoever_is_slow_or_absent(ask):
    chance = random.Random(0)
    for _ in range(40):
        nodes = [chance.randint(1, 4) for _ in range(chance.randint(1, 3))]
        ask("nodes", nodes)
        for _ in range(8):
            costs = chance.choices([0, 0, 10, 25, 200], k=sum(nodes))
            costs[chance.randrange(len(costs))] = 200
            ask("costs", costs)
            phases = [*chance.choices(range(20), k=6), chance.randint(200, 900)]
            _, *runners = ask("job", phases)
            assert len(runners) == sum(phases) and all(runner >= 0 and costs[runner] for runner in runners)
            ask("learn")


@pytest.mark.parametrize("nodes", [[4, 4], [5, 3], [2, 3, 2, 4]])
@pytest.mark.parametrize("in_group", [1, 2, 4])
def test_threads_read_the_panels_that_were_placed_on_their_node(ask, nodes, in_group):
    """Each node has a slow thread, whose work must stay on that node."""
    panels, panel_bytes = 1021, 1000
    groups = -(-panels // in_group)
    start(ask, [cost for threads in nodes for cost in [FAST] * (threads - 1) + [2 * FAST]], nodes, jobs=8)
    _, *runners = ask("job", [groups])
    firsts, strides = np.reshape(ask("panels", [groups, in_group]), (-1, 2)).T
    read = firsts[:, None] + strides[:, None] * np.arange(in_group)
    assert sorted(read[read < panels]) == list(range(panels))
    holders = np.searchsorted(numa._parts([(0, panels * panel_bytes)], nodes), read * panel_bytes, "right") - 1
    readers = np.repeat(range(len(nodes)), nodes)[runners]
    assert (holders == readers[:, None]).mean() > 0.92
