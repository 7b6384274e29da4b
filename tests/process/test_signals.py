"""The work that these tests interrupt would never end, so they need no clock: a signal that is lost is a timeout."""

import signal
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest

from graphport.runtime.kernels import memory, threads
from tests.models import model, saved
from tests.process.helper import COMMAND, ENVIRONMENT, LOOP, PRELUDE, python

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")

SESSION = """
session = gp.Session(gp.load("loop.onnx"), threads=1)

def run(n):
    return session.run({"n": np.array(n), "x": np.float32([1, 2])})["y"].tolist()
"""


@pytest.fixture
def folder(tmp_path):
    saved(model(LOOP), tmp_path / "loop.onnx")
    return tmp_path


def test_a_handler_ends_a_run_and_the_session_lives_on(folder):
    """The first run goes to a worker. The second follows a brief one, and so starts on the main thread."""
    code = """
        def expire(*_):
            raise TimeoutError

        signal.signal(signal.SIGALRM, expire)
        for _ in range(2):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            try:
                run(10**15)
            except TimeoutError:
                print(run(3), run(4))
    """
    assert python(SESSION + textwrap.dedent(code), folder).splitlines() == ["[-1.0, -2.0] [1.0, 2.0]"] * 2


def test_a_handler_that_returns_changes_no_result_and_asyncio_still_hears(folder):
    code = """
        import asyncio
        from graphport import backend, interrupts

        backend._BRIEF = float("inf")
        interrupts._PATIENCE = 0.001

        async def main():
            heard = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGALRM, heard.set)
            run(1)
            signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
            print(run(300_001))
            signal.setitimer(signal.ITIMER_REAL, 0)
            await heard.wait()
            heard.clear()
            signal.raise_signal(signal.SIGALRM)
            await heard.wait()

        asyncio.run(main())
    """
    assert python(SESSION + textwrap.dedent(code), folder) == "[-1.0, -2.0]\n"


def stopped(number, arguments, folder):
    """The exit status and stderr of a process that is signaled once it has printed a line."""
    with subprocess.Popen(
        arguments,
        cwd=folder,
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as process:
        try:
            process.stdout.readline()
            process.send_signal(number)
            return process.wait(60), process.stderr.read()
        finally:
            process.kill()


def command_with(code):
    """`graphport execute`, with `Session.run` replaced by the function `run` that the code defines."""
    patch = "\nreal = gp.Session.run\ngp.Session.run = run\nfrom graphport.cli import main\nmain()"
    script = PRELUDE + textwrap.dedent(code) + patch
    return [sys.executable, "-c", script, "execute", "loop.onnx", "-i", "n=1000000000000000", "-i", "x=1,2"]


STUCK = {
    "in onnxruntime": """
        def run(self, feeds):
            import threading
            threading.Timer(0.2, print, kwargs={"flush": True}).start()
            return real(self, feeds)
    """,
    "in a finalizer": """
        class Slow:
            def __del__(self):
                print(flush=True)
                time.sleep(1000)

        def run(self, feeds):
            Slow()
            time.sleep(1000)
    """,
    "deaf, with half an output written": """
        def run(self, feeds):
            from graphport import atomic
            with atomic.new_file(atomic.as_path("out.npz")):
                while True:
                    try:
                        print(flush=True)
                        time.sleep(1000)
                    except BaseException:
                        pass
    """,
}


@pytest.mark.parametrize(("where", "number"), list(zip(STUCK, (signal.SIGINT, signal.SIGTERM, signal.SIGTERM))))
def test_a_command_stops_quietly_and_leaves_nothing(where, number, folder):
    assert stopped(number, command_with(STUCK[where]), folder) == (128 + number, "")
    assert [path.name for path in folder.iterdir()] == ["loop.onnx"]


def test_returning_memory_to_the_pool_runs_no_python():
    """A signal's exception is raised in the next Python code to run, and would be lost in a weakref's callback."""
    calls = []
    array = memory.empty(1 << 16, "float32")
    address = array.ctypes.data
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    del array
    sys.setprofile(None)
    assert calls == []
    assert memory.empty(1 << 16, "float32").ctypes.data == address


@pytest.mark.parametrize("count", [1, 3])
def test_long_kernels_are_cut_into_short_rounds(count):
    nanoseconds = 60e9
    with threads.limit(count):
        rounds = list(threads.rounds(100_000, nanoseconds, most=8, multiple=16))
    parts = [bounds for parts in rounds for bounds in parts]
    assert [start for start, _ in parts] == [0] + [stop for _, stop in parts[:-1]] and parts[-1][1] == 100_000
    assert max(map(len, rounds)) == count
    assert max(stop - start for start, stop in parts) / 100_000 * nanoseconds < 1.1 * threads.ROUND


@pytest.mark.parametrize("count", [1, 3])
def test_rounds_change_no_result(count, rng, monkeypatch):
    from graphport.runtime.kernels.conv import conv_backward
    from graphport.runtime.kernels.matmul import matmul

    a, b = rng.standard_normal((70, 900), "f"), rng.standard_normal((900, 130), "f")
    x, w, g = (rng.standard_normal(shape, "f") for shape in [(4, 24, 24, 32), (3, 3, 32, 32), (4, 24, 24, 32)])

    def results():
        window = {"strides": [1, 1], "pads": [1] * 4, "dilations": [1, 1]}
        with threads.limit(count):
            return matmul(a, b), matmul(b.T, a.T), *conv_backward(x, w, g, **window)

    at_once = results()
    monkeypatch.setattr(threads, "ROUND", 5_000)
    for actual, expected in zip(results(), at_once):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * abs(expected).max())


def test_workers_drop_their_rounds_once_the_caller_is_interrupted():
    has_begun, done = threading.Event(), []

    def one_round(start, stop):
        has_begun.set()
        time.sleep(0.01)
        done.append(start)

    def task(start, stop):
        if start == 0:  # the caller's own part
            has_begun.wait()
            raise KeyboardInterrupt
        threads.split(one_round, 1000, 1000 * threads.ROUND)

    with threads.limit(2), pytest.raises(KeyboardInterrupt):
        threads.split(task, 2, threads.ROUND)
    assert 0 < len(done) < 1000


def test_an_interrupted_kernel_gives_its_helpers_back():
    from graphport.runtime.kernels.forking import fork
    from graphport.runtime.kernels.layout import _add_rows

    x, calls = np.ones(4096, "f"), []

    def interrupted(mailbox, *arguments):
        calls.append(arguments)
        if len(calls) == 2:  # the first was posted to a helper
            raise KeyboardInterrupt
        return _add_rows(mailbox, *arguments)

    with threads.limit(2), pytest.raises(KeyboardInterrupt):
        fork(interrupted, lambda start, stop: (x[start:stop], stop - start, np.zeros(1)), len(x), 1e8)
    assert calls[0][2] == 2048  # it ran to its end before its arrays could be freed
    assert not threads.pool()._owners


@pytest.mark.skipif(sys.platform != "linux", reason="uses /dev/full")
@pytest.mark.parametrize("arguments", [["--help"], ["execute", "loop.onnx", "-i", "n=1", "-i", "x=1,2"]])
def test_a_full_standard_output(arguments, folder):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        done = subprocess.run(
            COMMAND + arguments, cwd=folder, env=ENVIRONMENT, stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert done.returncode == 1
    assert len(done.stderr.splitlines()) == 1 and "No space left" in done.stderr


@pytest.mark.parametrize(("ending", "status"), [("return {}", 0), ("raise gp.InvalidInput('no')", 1), ("1 / 0", 1)])
def test_a_command_runs_its_exit_handlers_and_keeps_its_status(ending, status, folder):
    code = f"""
        def run(self, feeds):
            import atexit
            atexit.register(print, "tidied")
            {ending}
    """
    environment = ENVIRONMENT | {"PYTHONUNBUFFERED": ""}
    done = subprocess.run(command_with(code), cwd=folder, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (status, ["tidied"])
