"""What graphport adds to onnxruntime: `Session.run` on MiniLM, and each command on a tiny and a large model."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort
from huggingface_hub import hf_hub_download
from timing import best_time, duration, machine, table

import graphport as gp

DIGITS = Path(__file__).parents[1].absolute() / "examples" / "digits"


def minilm(name: str) -> str:
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


def session_row(name: str, shape: tuple[int, int]) -> list[str]:
    """The two take turns on one thread, so that noise hits both alike."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    bare, ours = ort.InferenceSession(minilm(name), options), gp.Session(gp.load(minilm(name)), threads=1)
    ids = np.random.default_rng(0).integers(30_000, size=shape)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    np.testing.assert_array_equal(ours.run(feeds)["last_hidden_state"], bare.run(None, feeds)[0])
    pairs = [
        [best_time(run, seconds=0.05) for run in (lambda: bare.run(None, feeds), lambda: ours.run(feeds))]
        for _ in range(15)
    ]
    ratio = statistics.median(second / first for first, second in pairs)
    return [name, f"{shape[0]} × {shape[1]}", duration(min(pairs)[0]), f"{ratio:.3f}"]


def command_time(*arguments: object) -> str:
    command = [Path(sys.executable).with_name("graphport"), *map(str, arguments)]
    return duration(best_time(lambda: subprocess.run(command, check=True, capture_output=True), seconds=1))


def command_rows() -> list[list[str]]:
    jobs = {
        "--help": lambda model: ["--help"],
        "inspect": lambda model: ["inspect", model],
        "validate": lambda model: ["validate", model],
        "execute": lambda model: ["execute", model, "--random"],
        "convert to ONNX": lambda model: ["convert", model, "out.onnx"],
        "convert to SavedModel": lambda model: ["convert", model, "out", "--to", "savedmodel"],
        "compare": lambda model: ["compare", model, "out.onnx"],
        "grad": lambda model: ["grad", model, "grad.onnx", "--lower"],
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        columns = [[command_time(*job(model)) for job in jobs.values()] for model in (DIGITS, minilm("model"))]
    return [list(row) for row in zip(jobs, *columns)]


if __name__ == "__main__":
    print(machine("graphport", "onnxruntime"), end="\n\n")
    rows = [session_row(name, shape) for name in ("model", "model_quantized") for shape in ((1, 8), (8, 128))]
    print(table(["MiniLM", "Tokens", "onnxruntime", "Session.run / onnxruntime"], rows), end="\n\n")
    print(table(["Whole process", "Digits (SavedModel, 80 kB)", "MiniLM (ONNX, 90 MB)"], command_rows()))
