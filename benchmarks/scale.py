"""How time and memory grow: with the number of nodes, with the weights, and with the rows that `execute` streams.

Each figure is one whole `graphport` process. The size test needs four times its model's size on disk.
"""

import argparse
import contextlib
import itertools
import math
import shutil
import tempfile
from pathlib import Path

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper, save
from processes import graphport
from timing import duration, machine, table

WIDTH = 4096


def write_model(path: Path, nodes: list, weights: list, width: int) -> None:
    x = helper.make_tensor_value_info("v0", TensorProto.FLOAT, ["n", width])
    y = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, ["n", width])
    graph = helper.make_graph(nodes, "benchmark", [x], [y], weights)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)


def link(index: int) -> NodeProto:
    """A node of one long chain with skip connections, so that depth grows too."""
    op_type = ["Tanh", "Sin", "Add"][index % 3]
    inputs = [f"v{index}", f"v{index - 2}"] if op_type == "Add" else [f"v{index}"]
    return helper.make_node(op_type, inputs, [f"v{index + 1}"])


def growth(counts: list[int]) -> str:
    jobs = {
        "ONNX to ONNX": ["convert", "m.onnx", "out.onnx"],
        "ONNX to .gport": ["convert", "m.onnx", "m.gport"],
        "ONNX to GraphDef": ["convert", "m.onnx", "m.pb"],
        "GraphDef to ONNX": ["convert", "m.pb", "out.onnx"],
        "ONNX to SavedModel": ["convert", "m.onnx", "saved", "--to", "savedmodel"],
        "execute ONNX": ["execute", "m.onnx", "--random"],
        "inspect --html": ["inspect", "m.onnx", "--html", "m.html"],
    }
    times = []
    for count in counts:
        write_model(Path("m.onnx"), [link(index) for index in range(count)], [], 8)
        times.append([graphport(*command).seconds for command in jobs.values()])
    rows = [[name, *map(duration, row), f"{row[-1] / row[-2]:.1f}×"] for name, row in zip(jobs, zip(*times))]
    return table(["Job", *(f"{count:,} nodes" for count in counts), "Last step"], rows)


def size(gigabytes: float) -> str:
    rng = np.random.default_rng(0)
    layer_bytes = WIDTH * WIDTH * 4
    layers = math.ceil(gigabytes * 1e9 / layer_bytes)
    megabytes = layers * layer_bytes / 1e6
    weights = []
    with Path("big.data").open("wb") as file:
        for i in range(layers):
            weights.append(TensorProto(name=f"w{i}", data_type=TensorProto.FLOAT, dims=[WIDTH] * 2, data_location=1))
            for key, value in {"location": "big.data", "offset": file.tell(), "length": layer_bytes}.items():
                weights[-1].external_data.add(key=key, value=str(value))
            (rng.standard_normal((WIDTH, WIDTH), "f") / 64).tofile(file)
    nodes = [helper.make_node("MatMul", [f"v{i}", f"w{i}"], [f"v{i + 1}"]) for i in range(layers)]
    write_model(Path("big.onnx"), nodes, weights, WIDTH)

    # A tour that takes every pair of the three formats in both directions, and each to itself.
    tour = ["onnx", "onnx", "gport", "gport", "savedmodel", "savedmodel", "onnx", "savedmodel", "gport", "onnx"]
    source = Path("big.onnx")
    rows = []
    for step, (before, after) in enumerate(itertools.pairwise(tour)):
        target = Path(f"step{step}", f"model.{after}")
        process = graphport("convert", source, target, "--to", after)
        rows.append([f"{before} to {after}", duration(process.seconds), f"{process.megabytes / megabytes:.2f}×"])
        shutil.rmtree(f"step{step - 1}", ignore_errors=True)
        source = target
    graphport("compare", "big.onnx", source)
    return table([f"{megabytes / 1e3:.1f} GB model", "Time", "Peak memory / weights"], rows)


def streaming(gigabytes: float) -> str:
    weight = numpy_helper.from_array(np.ones(WIDTH, "f"), "w")
    write_model(Path("m.onnx"), [helper.make_node("Add", ["v0", "w"], ["v1"])], [weight], WIDTH)
    np.lib.format.open_memmap("rows.npy", "w+", np.float32, (int(gigabytes * 1e9 / WIDTH / 4), WIDTH)).flush()
    process = graphport("execute", "m.onnx", "-i", "rows.npy", "-o", "out.npz", "--batch-size", 256)
    cost = f"{duration(process.seconds)}, peak {process.megabytes:.0f} MB"
    return f"execute --batch-size 256, {gigabytes:g} GB in and out: {cost}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[2_000, 20_000, 200_000])
    parser.add_argument("--gigabytes", type=float, default=3)
    parser.add_argument("--only", choices=["growth", "size", "streaming"])
    options = parser.parse_args()
    print(machine("graphport", "onnxruntime"))
    for test, argument in (growth, options.nodes), (size, options.gigabytes), (streaming, options.gigabytes):
        if options.only in (None, test.__name__):
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                print("\n" + test(argument), flush=True)
