import os

import pytest

import graphport as gp
from graphport import cores
from graphport.runtime.kernels import threads
from tests.models import perceptron, saved
from tests.process.helper import python

VERSION_1 = "4:memory:/other\n2:cpu,cpuacct:/docker/abc\n"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/pods/web", {"pods/cpu.max": "20000 100000", "pods/web/cpu.max": "400000 100000"}, 1),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ("", {}, None),
    ],
)
def test_quotas(groups, files, expected, tmp_path):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.quota(tmp_path) == expected


def test_default_threads_follow_the_quota(monkeypatch):
    monkeypatch.setattr(cores, "installed", lambda: 64)
    monkeypatch.setattr(cores, "quota", lambda: 1)
    (program,) = gp.Session(gp.load(perceptron(8))).programs
    assert program.session.get_session_options().intra_op_num_threads == threads.count() == 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity") or cores.usable() < 2, reason="needs Linux and two cores")
def test_new_threads_stay_within_a_mask_that_is_narrowed_later(tmp_path):
    saved(perceptron(8), tmp_path / "m.onnx")
    code = """
        def tasks():
            return set(map(int, os.listdir("/proc/self/task")))

        graph = gp.load("m.onnx")
        gp.Session(graph, threads=1)
        before, mask = tasks(), {min(os.sched_getaffinity(0))}
        os.sched_setaffinity(0, mask)
        default = gp.Session(graph)
        print(len(tasks() - before))
        explicit = gp.Session(graph, threads=3)
        print([os.sched_getaffinity(task) == mask for task in tasks() - before])
    """
    assert python(code, tmp_path).splitlines() == ["0", "[True, True]"]
