"""Writes graphport's own file: the graph exactly as it is, in one piece of any size."""

from __future__ import annotations

import functools
from pathlib import Path

from graphport import atomic
from graphport.exporter import weights
from graphport.exporter.request import Request, Translation
from graphport.ir import Graph
from graphport.ir.proto import to_proto
from graphport.passes.lower import lower_keeping_stops
from graphport.passes.opset import set_opset
from graphport.schemas import gport


def translate(graph: Graph, request: Request) -> Translation:
    if request.lower:
        lower_keeping_stops(graph)
    if request.opset is not None:
        set_opset(graph, request.opset)
    return Translation(functools.partial(write, graph))


def write(graph: Graph, path: Path) -> None:
    proto, large = to_proto(graph)
    proto.metadata_props.add(key=gport.ORIGIN, value=graph.origin)
    if graph.analyzed:
        proto.metadata_props.add(key=gport.ANALYZED, value="true")
    with atomic.new_file(path) as file:
        file.seek(gport.HEADER.size)
        out = weights.Checksummed(file)
        weights.refer(proto, large, gport.LOCATION, weights.write_external(out, large))
        offset = file.tell()
        model = proto.SerializeToString()
        out.write(model)
        file.seek(0)
        file.write(gport.HEADER.pack(*gport.Header(gport.MAGIC, gport.VERSION, out.checksum, offset, len(model))))
