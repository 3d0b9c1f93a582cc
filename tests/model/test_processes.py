"""What the engine owes to the process that it lives in. Each test is a script in a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

import unstall

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


def run_script(folder, body):
    opening = "import os, sys, threading, time, unstall\nmodel = unstall.load(sys.argv[1], device='cpu', threads=2)\n"
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", opening + textwrap.dedent(body), str(folder)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_core_imports_no_torch_and_unseeded_processes_differ(folder):
    body = """
    print(model.generate("Hello", temperature=1, max_new_tokens=32, ignore_eos=True).token_ids)
    assert not {"torch", "transformers"} & set(sys.modules)
    """
    assert run_script(folder, body) != run_script(folder, body)


def test_closing_gives_the_threads_back(folder):
    body = """
    import psutil
    model.generate([5], max_new_tokens=3)
    before = psutil.Process().num_threads()
    model.close()
    time.sleep(0.1)
    print(before - psutil.Process().num_threads())
    """
    assert run_script(folder, body) == "1\n"


def test_exit_is_clean_with_requests_in_flight(folder):
    body = """
    import asyncio
    def busy(generate):
        try:
            while True:
                generate()
        except (unstall.UnstallError, RuntimeError):  # asyncio's own, when its executor is shut down
            pass
    for generate in (lambda: model.generate([5], ignore_eos=True), lambda: asyncio.run(model.agenerate([6]))):
        threading.Thread(target=busy, args=[generate], daemon=True).start()
    unfinished = model.stream([7], ignore_eos=True)
    next(unfinished)
    time.sleep(0.3)
    print("leaving")
    """
    assert run_script(folder, body) == "leaving\n"


@posix
def test_a_child_works_though_forked_in_the_middle_of_a_step(folder):
    body = """
    options = dict(max_new_tokens=30, ignore_eos=True)
    expected, running = model.generate([5], **options).token_ids, True
    def busy():
        while running:
            assert model.generate([5], **options).token_ids == expected
    thread = threading.Thread(target=busy)
    thread.start()
    for turn in range(20):
        time.sleep(0.003)
        if (child := os.fork()) == 0:
            right = turn % 2 or model.generate([5], **options).token_ids == expected
            model.close()
            os._exit(0 if right else 1)
        print(os.waitpid(child, 0)[1], end="")
    running = False
    """
    assert run_script(folder, body) == "0" * 20


@posix
def test_a_child_of_a_torch_model_gets_a_clear_error(folder, monkeypatch):
    with unstall.load(folder, backend="torch", device="cpu") as model, monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        with pytest.raises(unstall.UnstallError, match="Load it in each worker"):
            model.generate([5])


@posix
def test_ctrl_c_at_any_moment_leaves_the_model_usable(folder):
    body = """
    import signal
    from unstall.model import runtime_of
    options = dict(max_new_tokens=30, ignore_eos=True)
    expected = model.generate([5] * 40, **options).token_ids
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for turn in range(1000):
        try:
            signal.setitimer(signal.ITIMER_REAL, 1e-5 + turn * 2e-6)
            while True:
                assert model.generate([5] * 40, **options).token_ids == expected
        except KeyboardInterrupt:
            pass
    assert model.generate([5] * 40, **options).token_ids == expected
    print(runtime_of(model).loop.scheduler.cache.held_tokens)
    """
    assert run_script(folder, body) == "0\n"
