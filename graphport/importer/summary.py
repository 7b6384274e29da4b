"""What is in a model file, in its format's own terms. Making it needs no import, so unknown ops do no harm."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from graphport.errors import InvalidModel, NoOpNameFound, Unsupported
from graphport.importer.program import Program
from graphport.ir import Graph, Port


class NodeSummary(NamedTuple):
    name: str  # unique in the model
    op: str
    inputs: list[str]  # the names of the nodes that it reads
    shape: tuple[int | str | None, ...] | None  # of its first output, if the file records it
    parent: str | None  # the branch or loop that it is inside


@dataclass(frozen=True)
class Summary:
    inputs: list[Port]  # of the chosen signature or part, like all but `signatures`
    outputs: list[Port]
    ops: Counter[str]  # the nodes in the file, with each function counted once
    parameters: int
    parameter_bytes: int
    nodes: list[NodeSummary]  # in order of execution
    signatures: dict[str, tuple[list[Port], list[Port]]] = field(default_factory=dict)  # inputs and outputs
    tags: list[str] = field(default_factory=list)
    opsets: dict[str, int] = field(default_factory=dict)
    producer: str = ""
    metadata: dict[str, str] = field(default_factory=dict)
    format: str = ""
    file_bytes: int = 0


def summarize_program(program: Program) -> Summary:
    """The caller adds what only its format knows, with `dataclasses.replace`."""

    def port(name: str, tensor: str) -> Port:
        declared = program.declared.get(tensor, Port(name, None, None))
        return Port(name, declared.dtype, declared.shape)

    inputs = [port(name, tensor) for name, tensor in program.inputs.items()]
    writers = {tensor: name for name, tensor in program.inputs.items()}
    nodes = [NodeSummary(port.name, "Input", [], port.shape, None) for port in inputs]
    for node in program.schedule(program.producers, writers):
        sources = [writers[name] for name in node.reads() if name in writers]
        shape = port(node.name, node.outputs[0]).shape
        nodes.append(NodeSummary(node.name, node.op, sources, shape, None))
        writers.update(dict.fromkeys(node.outputs, node.name))
    weights = [stored.array for stored in set(program.stored.values()) if stored.is_weight]
    return Summary(
        inputs=inputs,
        outputs=[port(name, tensor) for name, tensor in program.outputs.items()],
        ops=Counter(node.op for node in program.nodes),
        parameters=sum(array.size for array in weights),
        parameter_bytes=sum(array.nbytes for array in weights),
        nodes=nodes,
    )


def with_imported_ports(summary: Summary, read: Callable[[], Graph]) -> Summary:
    """For a file that does not record its outputs' types. They stay unknown if the model cannot be imported."""
    try:
        graph = read()
    except (NoOpNameFound, InvalidModel, Unsupported):
        return summary
    return replace(summary, inputs=graph.inputs, outputs=graph.outputs)
