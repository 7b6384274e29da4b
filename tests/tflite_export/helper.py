"""LiteRT, to run what graphport writes."""

from collections import Counter

import pytest

import graphport as gp
from graphport.schemas import flatbuffer
from graphport.schemas.tflite import tables
from tests.export_cases.one_op import assert_same, expected

litert = pytest.importorskip("ai_edge_litert.interpreter")


def written(source, folder):
    gp.save(source if isinstance(source, gp.Graph) else gp.load(source), folder / "model.tflite")
    return folder / "model.tflite"


def runner(path, signature="serving_default", delegate=True):
    resolvers = litert.OpResolverType
    resolver = resolvers.AUTO if delegate else resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = litert.Interpreter(str(path), num_threads=1, experimental_op_resolver_type=resolver)
    run = interpreter.get_signature_runner(signature)
    return lambda feeds: run(**feeds)


def check(proto, feeds, folder, reference=False, tolerance=1e-4):
    """The model gives in LiteRT what it gives in ONNX. Returns the file."""
    path = written(proto, folder)
    assert_same(runner(path)(feeds), expected(proto, feeds, reference), tolerance)
    return path


def decoded(path):
    return flatbuffer.decode(tables.MODEL, path.read_bytes())


def operators(path):
    model = decoded(path)
    return Counter(model.operator_codes[op.opcode_index].name for graph in model.subgraphs for op in graph.operators)
