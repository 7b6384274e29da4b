"""Times whole fine-tuning jobs, from files to a saved model, against PyTorch's usual recipe.

    python benchmarks/finetuning.py [--only GLOB] [--threads N] [--no-peers] [--folder FOLDER]

The text job tells which package of Python's standard library a docstring's first sentence comes from. The image jobs
read scikit-learn's digits, as PNG files, with a pretrained ResNet-18. Each run has a process of its own.
"""

import argparse
import ast
import contextlib
import csv
import fnmatch
import io
import json
import re
import sys
import sysconfig
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from timing import duration, machine, peak_megabytes, run_isolated, table

PACKAGES = ("asyncio", "email", "logging", "tkinter", "unittest")
SENTENCES = 2000
PICTURES = 1000
IMAGE_SIZE = 96
HELD_OUT = 0.2
BATCH_SIZE = 32
LORA_RANK = 8


class Job(NamedTuple):
    label: str
    is_text: bool
    trained: str  # "all", "lora" or "head"
    epochs: int
    lr: float


JOBS = {
    "text": Job("MiniLM, all weights", True, "all", 2, 1e-4),
    "lora": Job("MiniLM, LoRA", True, "lora", 2, 1e-3),
    "head": Job("ResNet-18, a new head alone", False, "head", 10, 1e-2),
    "images": Job("ResNet-18, all weights", False, "all", 2, 1e-3),
}


def first_sentences(package: str) -> set[str]:
    found = set()
    for path in Path(sysconfig.get_path("stdlib"), package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and ast.get_docstring(node):
                words = " ".join(ast.get_docstring(node).partition("\n\n")[0].split())
                found.add(re.split(r"(?<=\.) ", words)[0])
    return found


def prepare(folder: Path) -> None:
    """Write the data and the ONNX models."""
    import pretrained
    from huggingface_hub import hf_hub_download
    from PIL import Image
    from sklearn.datasets import load_digits

    rows = [(sentence, package) for package in PACKAGES for sentence in sorted(first_sentences(package))]
    rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))[:SENTENCES]]
    cut = round(len(rows) * HELD_OUT)
    for name, part in (("validation", rows[:cut]), ("train", rows[cut:])):
        with (folder / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *part])
    digits = load_digits()
    for number, index in enumerate(np.random.default_rng(0).permutation(len(digits.target))[:PICTURES]):
        home = folder / ("validation" if number < PICTURES * HELD_OUT else "train") / str(digits.target[index])
        home.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(digits.images[index] * 255 / 16)).save(home / f"{number}.png")
    for name in ("onnx/model.onnx", "tokenizer.json"):
        (folder / Path(name).name).symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", name))
    pretrained.export_resnet18(folder / "resnet.onnx", IMAGE_SIZE)


def in_graphport(job: Job, folder: Path, threads: int) -> tuple[float, float]:
    """The memory before the job, and the accuracy after it."""
    import onnxruntime  # noqa: F401
    import tokenizers  # noqa: F401
    from PIL import Image  # noqa: F401

    import graphport as gp
    import graphport.training.job
    from graphport.cli import cli

    gp.ops.cubederivative(np.zeros(1 << 18, np.float32))  # loads Numba's runtime
    before = peak_megabytes()
    if job.is_text:
        source = "model.onnx", "--data", "train.csv", "--validation", "validation.csv", "--tokenizer", "tokenizer.json"
    else:
        source = "resnet.onnx", "--data", "train", "--validation", "validation", "--normalize", "imagenet"
    options = {"all": [], "lora": ["--lora", LORA_RANK], "head": ["--trainable", "head/*"]}[job.trained]
    options += ["--new-head", len(PACKAGES) if job.is_text else 10, "--epochs", job.epochs, "--lr", job.lr]
    options += ["--batch-size", BATCH_SIZE, "--threads", threads, "--history", "history.jsonl"]
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        cli(list(map(str, ["train", *source, "tuned.onnx", *options])), standalone_mode=False)
    last_epoch = json.loads((folder / "history.jsonl").read_text().splitlines()[-1])
    return before, last_epoch["validation_accuracy"]


def in_torch(job: Job, folder: Path, threads: int) -> tuple[float, float]:
    import pretrained
    import torch
    import torch._dynamo  # the optimizers load it

    before = peak_megabytes()
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    if job.is_text:
        model = pretrained.MiniLM(len(PACKAGES), LORA_RANK if job.trained == "lora" else None)
        train, validation = (pretrained.sentences(folder, name, PACKAGES) for name in ("train", "validation"))
    else:
        model = pretrained.resnet18(10).requires_grad_(job.trained == "all")
        model.fc.requires_grad_(True)
        train, validation = (pretrained.pictures(folder / name, IMAGE_SIZE) for name in ("train", "validation"))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], job.lr, fused=True)
    for _ in range(job.epochs):
        model.train(job.trained != "head")  # a frozen layer keeps its statistics, as it does in graphport
        for *inputs, labels in train(BATCH_SIZE, shuffle=True):
            torch.nn.functional.cross_entropy(model(*inputs), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        model.eval()
        with torch.inference_mode():
            right = [model(*inputs).argmax(1) == labels for *inputs, labels in validation(BATCH_SIZE, shuffle=False)]
    torch.save(model.state_dict(), folder / "tuned.pt")
    return before, torch.cat(right).float().mean().item()


def work(library: str, job: Job, folder: Path, threads: int) -> None:
    """The time includes the imports, and the memory does not."""
    start = time.perf_counter()
    before, accuracy = {"graphport": in_graphport, "PyTorch": in_torch}[library](job, folder, threads)
    seconds = time.process_time() if threads == 1 else time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "megabytes": peak_megabytes() - before, "accuracy": accuracy}))


def measure(library: str, name: str, folder: Path, threads: int) -> dict[str, float]:
    arguments = "--worker", library, "--only", name, "--folder", folder, "--threads", threads
    (result,) = run_isolated(__file__, *arguments, seconds=3600, OMP_NUM_THREADS=str(threads))
    print(name, library, result, file=sys.stderr)
    return result


def row(job: Job, results: list[dict[str, float]]) -> list[str]:
    times = [duration(result["seconds"]) for result in results]
    memory = [f"{result['megabytes']:.0f}" for result in results]
    accuracy = [f"{result['accuracy']:.1%}" for result in results]
    speedup = f"{results[-1]['seconds'] / results[0]['seconds']:.1f}×"
    return [job.label, str(job.epochs), " / ".join(times), speedup, " / ".join(memory), " / ".join(accuracy)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", metavar="GLOB", default="*", help=f"among {', '.join(JOBS)}")
    parser.add_argument("--threads", type=int, default=1, help="on one, the times are CPU times")
    parser.add_argument("--no-peers", action="store_true", help="measure graphport alone")
    parser.add_argument("--folder", type=Path, help="keep the data and models here for the next run")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.worker:
        work(options.worker, JOBS[options.only], options.folder, options.threads)
        return
    print(machine("graphport", "onnxruntime", "numba", "torch"))
    libraries = ["graphport"] if options.no_peers else ["graphport", "PyTorch"]
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.folder or Path(scratch)).absolute()
        if not (folder / "resnet.onnx").exists():
            folder.mkdir(exist_ok=True)
            prepare(folder)
        for name in fnmatch.filter(JOBS, options.only):
            measure("graphport", name, folder, options.threads)  # fills the kernels' cache, so compiling is not counted
            rows.append(row(JOBS[name], [measure(library, name, folder, options.threads) for library in libraries]))
    print(f"\n{' / '.join(libraries)}, on {options.threads} thread(s)\n")
    print(table(["Job", "Epochs", "Time", "Speedup", "Peak MiB", "Validation accuracy"], rows))


if __name__ == "__main__":
    main()
