"""The program that a signature stands for, with its variables as further inputs and outputs."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from graphport.errors import InvalidInput, InvalidModel, abridged
from graphport.importer.program import Program
from graphport.importer.tflite.driver import Slot
from graphport.importer.tflite.file import DTYPES, File, numbered
from graphport.importer.tflite.programs import Body, Translator, unique_name
from graphport.ir import Graph, Port
from graphport.schemas.tflite import tables

log = logging.getLogger("graphport")

_DEFAULT = "serving_default"


def has_default(file: File) -> bool:
    keys = [signature.signature_key for signature in file.model.signature_defs]
    return len(keys) <= 1 or _DEFAULT in keys


def ports(file: File, signature: tables.Signature) -> tuple[list[Port], list[Port]]:
    """A signature's inputs and outputs."""
    tensors = file.subgraph(signature.subgraph_index).tensors

    def port(named: tables.TensorMap) -> Port:
        tensor = numbered(tensors, named.tensor_index, "tensor")
        return Port(named.name, DTYPES.get(tensor.type), file.shape(tensor, is_port=True))

    return list(map(port, signature.inputs)), list(map(port, signature.outputs))


def main_program(file: File, key: str | None) -> Program:
    signature = _signature(file, key)
    body = Translator(file).body(signature.subgraph_index if signature else 0)
    inputs = {slot.name: slot for slot in body.inputs}
    outputs = {slot.name: slot for slot in body.outputs}
    if signature is not None:
        inputs = {named.name: body.slot(named.tensor_index) for named in signature.inputs}
        outputs = {named.name: body.read(named.tensor_index) for named in signature.outputs}
    _require_tensors([*inputs.items(), *outputs.items()])
    _name_resources(body, [*inputs, *outputs])
    _open_resources(body)
    outputs |= {f"{resource.name}_out": slot for resource, slot in body.after.items()}
    return body.program(inputs, outputs)


def announce_state(program: Program, graph: Graph) -> None:
    outputs = {port.name for port in graph.outputs}
    inputs = {value.name for value in graph.model.graph.inputs}
    variables = [node.attributes["name"] for node in program.nodes if node.op == "_RESOURCE"]
    changed = [str(name) for name in variables if f"{name}_in" in inputs and f"{name}_out" in outputs]
    if changed:
        listed = abridged(changed, 5)
        log.warning("The model keeps state (%s): to go on from a run, feed its NAME_out to the next as NAME_in", listed)


def _signature(file: File, key: str | None) -> tables.Signature | None:
    signatures = {signature.signature_key: signature for signature in file.model.signature_defs}
    if key is None and len(signatures) <= 1:
        return next(iter(signatures.values()), None)
    key = key or _DEFAULT
    if key not in signatures:
        choices = f"--signature can be {', '.join(signatures)}" if signatures else "it has none"
        raise InvalidInput(f"The model has no signature {key!r}; {choices}")
    return signatures[key]


def _require_tensors(named: Sequence[tuple[str, Slot]]) -> None:
    for name, slot in named:
        if not name or slot.dtype is None:
            raise InvalidModel(f"The input or output {name!r} has no name, or is a resource or a list")


def _name_resources(body: Body, port_names: Sequence[str]) -> None:
    """Give them names that differ, and whose NAME_in and NAME_out are no ports already."""
    taken = {name.rpartition("_")[0] for name in port_names if name.endswith(("_in", "_out"))}
    for resource in body.translator.resources.values():
        resource.name = unique_name(resource.name, taken)


def _open_resources(body: Body) -> None:
    """Add a node for each resource, which gives what it holds as a run begins."""
    initial = body.initial_contents()
    for resource in [*body.after, *body.before]:
        body.on_entry(resource)
    for resource, slot in body.before.items():
        attributes = {
            "name": resource.name,
            "holds": resource.slot,
            "changes": resource in body.after,
            "starts_at_zero": resource.starts_at_zero,
        }
        body.add_node(resource.name, "_RESOURCE", [initial.get(resource)], [slot], attributes)
