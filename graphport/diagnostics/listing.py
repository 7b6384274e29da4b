"""A model's weights and inner tensors, under the names that `train`, `grad` and `--outputs` take."""

from __future__ import annotations

from dataclasses import dataclass

from graphport.autodiff import differentiable_copy, parameters
from graphport.autodiff.pytorch import PARAMETER
from graphport.diagnostics.text import table
from graphport.errors import naming_file
from graphport.ir import Graph, Port, dims, values


@dataclass(frozen=True)
class Weight:
    port: Port
    trainable: bool  # whether `train` takes it by default
    parameter: str | None  # its name in PyTorch, if the file calls it something else
    nodes: list[str]  # those that read it

    def row(self) -> tuple[str, ...]:
        role = "parameter" if self.trainable else "fixed"
        return self.port.name, _type(self.port), role, self.parameter or ", ".join(self.nodes[:2])


@dataclass(frozen=True)
class InnerTensor:
    port: Port
    op: str

    def row(self) -> tuple[str, ...]:
        return self.port.name, _type(self.port), self.op


def listing(graph: Graph, weights: bool, tensors: bool) -> dict[str, list[Weight] | list[InnerTensor]]:
    with naming_file(graph.source):
        typed = differentiable_copy(graph, trust_names=True)
    found: dict[str, list[Weight] | list[InnerTensor]] = {}
    if weights:
        found["weights"] = _weights(typed)
    if tensors:
        found["tensors"] = _inner_tensors(typed)
    return found


def as_text(sections: dict[str, list[Weight] | list[InnerTensor]]) -> str:
    blocks = []
    for heading, entries in sections.items():
        lines = table(entry.row() for entry in entries).splitlines()
        blocks.append("\n  ".join([f"{heading.capitalize()} ({len(entries):,})", *lines]))
    return "\n\n".join(blocks)


def _weights(graph: Graph) -> list[Weight]:
    trainable = set(parameters(graph))
    found = []
    for value in filter(values.is_weight, graph.model.graph.initializers.values()):
        readers = [str(node.name) for node in value.consumers()]
        found.append(Weight(graph.port(value), value.name in trainable, value.metadata_props.get(PARAMETER), readers))
    return found


def _inner_tensors(graph: Graph) -> list[InnerTensor]:
    found = []
    for node in graph.model.graph:
        computed = [value for value in node.outputs if value.name and value.const_value is None]
        found += [InnerTensor(graph.port(value), node.op_type) for value in computed]
    return found


def _type(port: Port) -> str:
    return ("any" if port.dtype is None else values.dtype_name(port.dtype)) + dims.show(port.shape)
