"""Builds a graph from a function, and checks that a pass leaves its results alone."""

from collections import Counter

import numpy as np
import onnx

from graphport import backend
from graphport.ir import GraphBuilder, weight
from graphport.ir.proto import to_proto
from graphport.passes.lower import lowered

SIZES = {"n": 2, "h": 6, "w": 7, "t": 5}  # what the named dimensions are when a test runs


def random(*shape, dtype="float32"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def w(*shape, name="w", dtype="float32"):
    """A weight, different from every other of the graph."""
    tensor = weight(name, np.empty(shape, dtype))
    tensor.known[...] = np.random.default_rng(list(tensor.name.encode())).normal(0, 0.5, shape)
    return tensor


def build(function, *shapes, dtype="float32"):
    with GraphBuilder() as builder:
        results = function(*(builder.input(f"x{i}", dtype, shape) for i, shape in enumerate(shapes)))
        results = results if isinstance(results, list | tuple) else [results]
        return builder.build({f"y{i}": result for i, result in enumerate(results)})


def feeds_for(graph, sizes=SIZES):
    rng = np.random.default_rng(0)
    return {p.name: rng.normal(size=[sizes.get(d, d) for d in p.shape]).astype(p.dtype) for p in graph.inputs}


def run(graph, feeds):
    """In onnxruntime, with none of its own optimizations, after ONNX's full check."""
    proto, large = to_proto(lowered(graph))
    for tensor in proto.graph.initializer:
        if tensor.name in large:
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.ascontiguousarray(large[tensor.name].numpy()), tensor.name))
    onnx.checker.check_model(proto, full_check=True)
    ort = backend.runtime()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def ops(graph):
    return Counter(node.op_type for node in graph.nodes() if node.op_type != "Constant")


def check(transform, graph, feeds=None, tolerance=2e-5):
    """The transformed copy of `graph`, once it is seen to compute the same."""
    changed = graph.copy()
    transform(changed)
    assert [(p.name, p.dtype) for p in changed.outputs] == [(p.name, p.dtype) for p in graph.outputs]
    for given in feeds or [feeds_for(graph)]:
        for got, expected in zip(run(changed, given), run(graph, given), strict=True):
            np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance, strict=True)
    return changed
