"""Recovers what PyTorch's exporters blur: which parameter each use of a weight stands for.

They merge weights that happen to be equal, such as those of fresh norms, and rename the matrices that they transpose.
The TorchScript exporter leaves an Identity under the name of each weight that it merged. The default exporter leaves
the names in each node's metadata.
"""

from __future__ import annotations

import logging
import re
from collections import defaultdict

import onnx_ir as ir

from graphport.ir import Graph, values
from graphport.ir.shapes import PRODUCTS

PARAMETER = "parameter"  # in a weight's metadata: its name in PyTorch, if the file calls it something else

_FX_NODE = "pkg.torch.onnx.fx_node"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_CONSTANT = ""  # the owner of a weight that an exporter made up

_log = logging.getLogger("graphport")


def restore_parameters(graph: Graph) -> None:
    """Give each parameter a weight of its own. Those that the model ties on purpose stay tied."""
    if graph.model.producer_name != "pytorch":
        return
    main = graph.model.graph
    untied = [*_untie_aliases(main), *_untie_by_metadata(main)]
    _name_by_scope(main)
    if untied:
        _log.info("Untied %d weights that the exporter merged for being equal, such as %r", len(untied), untied[0])


def _untie_aliases(main: ir.Graph) -> list[str]:
    aliases = {}
    for node in main:
        source = _aliased_weight(node)
        if source is not None:
            aliases[node.outputs[0]] = source
    has_clones = any(not _is_anonymous(alias) and not _is_uniform(source) for alias, source in aliases.items())
    merged = [alias for alias in aliases if _was_merged(alias, aliases, has_clones)]
    for alias in merged:
        weight = _copy(aliases[alias], str(alias.name))
        alias.replace_all_uses_with(weight)
        main.remove(alias.producer(), safe=True)  # type: ignore[arg-type]
        main.register_initializer(weight)
    return [str(alias.name) for alias in merged]


def _aliased_weight(node: ir.Node) -> ir.Value | None:
    if node.op_type != "Identity" or node.doc_string or node.outputs[0].is_graph_output():
        return None
    return node.inputs[0] if _is_float_weight(node.inputs[0]) else None


def _was_merged(alias: ir.Value, aliases: dict[ir.Value, ir.Value], has_clones: bool) -> bool:
    """A tied matrix is transposed once for each use, and merged again. Its layers' biases tell it from a clone."""
    source = aliases[alias]
    if not _is_anonymous(alias) or _is_uniform(source):
        return True
    bias = _bias_after(alias, aliases)
    if bias is None:
        return has_clones
    if bias not in aliases:
        return False
    return has_clones or not _is_uniform(aliases[bias])


def _bias_after(matrix: ir.Value, aliases: dict[ir.Value, ir.Value]) -> ir.Value | None:
    for product in matrix.consumers():
        for node in product.outputs[0].consumers():
            for value in node.inputs if node.op_type == "Add" else ():
                if value in aliases or _is_float_weight(value):
                    return value
    return None


def _untie_by_metadata(main: ir.Graph) -> list[str]:
    targets = dict(re.findall(r"(\w+): (?:PARAMETER|BUFFER) target='([^']+)'", main.metadata_props.get(_SIGNATURE, "")))
    if not targets:
        return []
    uses = defaultdict[ir.Value, dict[str, list[tuple[ir.Node, int]]]](dict)
    for node in main:
        for slot, owner in _owners(node).items():
            uses[node.inputs[slot]].setdefault(owner, []).append((node, slot))  # type: ignore[index]
    taken = {value.name for value in values.values_in(main)}
    untied = []
    for weight, by_owner in uses.items():
        # The weight stays with the parameter that it is named after, or else with the first.
        keeper, *others = sorted(by_owner, key=lambda owner: targets.get(owner) != weight.name)
        for owner in others:
            name = targets.get(owner)
            if name is None or name in taken or _is_rearranged(weight):
                name = f"{weight.name}_{len(taken)}"
            taken.add(name)
            copy = _copy(weight, name)
            main.register_initializer(copy)
            _describe(copy, owner, targets)
            for node, slot in by_owner[owner]:
                node.replace_input_with(slot, copy)
            untied.append(name)
        _describe(weight, keeper, targets)
    return untied


def _owners(node: ir.Node) -> dict[int, str]:
    """For the node's weights, by position: the parameter or buffer that each is, in the exporter's spelling."""
    call = node.metadata_props.get(_FX_NODE, "")
    named = re.findall(r"%([pb]_\w+)", call.partition("args =")[2])
    slots = [slot for slot, value in enumerate(node.inputs) if _is_float_weight(value) and _size(value) > 1]
    if node.op_type == "InstanceNormalization" and "group_norm" in call:
        return dict.fromkeys(slots, _CONSTANT)
    if "batch_norm" in call and node.op_type != "BatchNormalization":  # it was folded into this node
        return {}
    if len(slots) == len(named):
        return dict(zip(slots, named))
    if len(slots) == 1 and len(named) == 2:  # one step of a layer with a weight and a bias
        return {slots[0]: named[node.op_type == "Add"]}
    return {}


def _describe(weight: ir.Value, owner: str, targets: dict[str, str]) -> None:
    if not owner.startswith("p_"):
        values.set_trainable(weight, False)
    if targets.get(owner, weight.name) != weight.name:
        weight.metadata_props[PARAMETER] = targets[owner]


def _name_by_scope(main: ir.Graph) -> None:
    """The TorchScript exporter's `onnx::MatMul_7`, read by the node `/block/query/MatMul`, was `block.query.weight`."""
    for weight in filter(_is_anonymous, main.initializers.values()):
        for node, slot in weight.uses():
            module = _module_of(node.name or "")
            if module and node.op_type in PRODUCTS:
                weight.metadata_props.setdefault(PARAMETER, f"{module}.{'bias' if slot == 2 else 'weight'}")


def _module_of(node_name: str) -> str:
    """A member of a sequence repeats its parent's name: `/layer4/layer4.0/conv1/Conv` is in `layer4.0.conv1`."""
    scopes = node_name.split("/")[1:-1]
    kept = [scope for scope, inner in zip(scopes, [*scopes[1:], ""]) if not inner.startswith(f"{scope}.")]
    return ".".join(kept)


def _copy(weight: ir.Value, name: str) -> ir.Value:
    assert weight.const_value is not None
    return values.holding(values.stored(values.contents(weight.const_value)), name)


def _is_float_weight(value: ir.Value | None) -> bool:
    if value is None or value.const_value is None or not value.is_initializer():
        return False
    return value.const_value.dtype.is_floating_point()


def _size(weight: ir.Value | None) -> int:
    assert weight is not None and weight.const_value is not None
    return weight.const_value.size


def _is_rearranged(weight: ir.Value) -> bool:
    return "pkg.onnxscript.optimizer.folded_from" in weight.metadata_props


def _is_anonymous(value: ir.Value) -> bool:
    name = str(value.name)
    return name.startswith("onnx::") or name.isdecimal()


def _is_uniform(weight: ir.Value) -> bool:
    assert weight.const_value is not None
    array = values.contents(weight.const_value)
    return bool((array == array.flat[:1]).all())
