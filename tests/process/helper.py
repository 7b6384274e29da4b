"""What may hang, crash or change the whole process runs in one of its own."""

import os
import subprocess
import sys
import textwrap

from tests.paths import ROOT

PRELUDE = "import gc, os, signal, sys, time, weakref, numpy as np, graphport as gp\n"
COMMAND = [sys.executable, "-m", "graphport"]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}

# For ever, to all purposes, if n is large.
LOOP = """g (int64 n, float[2] x) => (float[2] y) {
    y = Loop<body = b (int64 i, bool on, float[2] a) => (bool still, float[2] c) {
        still = Identity(on)
        c = Neg(a)
    }>(n, "", x)
}"""


def python(code, folder, **environment):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(code)],
        cwd=folder,
        env=ENVIRONMENT | environment,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    assert "Exception ignored" not in done.stderr, done.stderr
    return done.stdout
