"""Makes a signature of a function that a SavedModel holds without one, as TF Hub's models do.

The main graph has no call to such a function. So this adds one, with what TensorFlow's loader would bind to it.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.tensorflow.traces import Trace
from graphport.schemas.tensorflow.attributes import encode_attribute
from graphport.schemas.tensorflow.dtypes import decode_dtype
from graphport.schemas.tensorflow.messages import Message

_HIDDEN = ("signatures", "keras_api", "__saved_model_")


def named_functions(objects: Message) -> dict[str, Message]:
    """The saved functions by their paths from the root, such as `encoder.__call__`, shallowest first."""
    found = {}
    seen = {0}
    pending = [("", node) for node in objects.nodes[:1]]
    for prefix, node in pending:
        for child in node.children:
            name = child.local_name
            is_private = name.startswith("_") and name != "__call__"
            if is_private or name.startswith(_HIDDEN) or child.node_id in seen or child.node_id >= len(objects.nodes):
                continue
            target = objects.nodes[child.node_id]
            if target.function.concrete_functions or target.HasField("bare_concrete_function"):
                found[prefix + name] = target
            elif target.HasField("user_object"):
                seen.add(child.node_id)
                pending.append((f"{prefix}{name}.", target))
    return found


class Caller:
    """Adds nodes to the main graph. `assignments` must run after the model's own restoring."""

    def __init__(self, meta: Message, nodes: dict[str, Message], checkpoint_keys: Mapping[int, str]) -> None:
        self._meta = meta
        self._nodes = nodes
        self._checkpoint_keys = checkpoint_keys
        self._bound: dict[int, str | None] = {}
        self._handles: set[str] = set()
        self.assignments: list[str] = []

    def add_signature(self, key: str, trace: Trace) -> None:
        signature = self._meta.signature_def[key]
        arguments = []
        for argument in trace.arguments:
            dtype = decode_dtype(argument.spec.dtype)
            if argument.default is not None:
                arguments.append(self._constant(argument.name, argument.default, dtype))
                continue
            placeholder = self._add(argument.name, "Placeholder", dtype=encode_attribute(dtype, "type"))
            self._nodes[placeholder].attr["shape"].shape.CopyFrom(argument.spec.shape)
            _describe(signature.inputs[argument.name], f"{placeholder}:0", argument.spec)
            arguments.append(placeholder)
        call = self._call(trace.function, arguments)
        for number, (name, spec) in enumerate(trace.results.items()):
            _describe(signature.outputs[name], f"{call}:{number}", spec)

    def _call(self, function: str, arguments: list[str]) -> str:
        captured = self._meta.object_graph_def.concrete_functions[function].bound_inputs
        return self._add(function, function, *arguments, *map(self._bind, captured))

    def _bind(self, number: int) -> str:
        """The tensor of the main graph that stands for an object."""
        if number not in self._bound and 0 <= number < len(self._meta.object_graph_def.nodes):
            self._bound[number] = None  # so that an object which needs itself is noticed
            self._bound[number] = self._make(number)
        tensor = self._bound.get(number)
        if tensor is None:
            raise InvalidModel(f"The function captures the object {number}, which the file does not define")
        return tensor

    def _make(self, number: int) -> str | None:
        objects = self._meta.object_graph_def.nodes
        node = objects[number]
        kind = node.WhichOneof("kind")
        if kind == "variable" and number in self._checkpoint_keys:
            return self._variable(node.variable, self._checkpoint_keys[number])
        if kind == "constant":
            return str(node.constant.operation)
        if kind == "asset" and node.asset.asset_file_def_index < len(self._meta.asset_file_def):
            return str(self._meta.asset_file_def[node.asset.asset_file_def_index].tensor_info.name)
        if kind == "resource":  # its shared name makes it the very table that the main graph fills
            makers = [objects[child.node_id] for child in node.children if child.local_name == "_create_resource"]
            functions = [name for maker in makers for name in maker.function.concrete_functions]
            return self._call(functions[0], []) if functions else None
        raise Unsupported(f"The function captures a {kind}, which graphport cannot restore")

    def _variable(self, saved: Message, key: str) -> str:
        dtype = decode_dtype(saved.dtype)
        variable = saved.name
        if not self._is_free_handle(variable, saved):
            variable = self._add(saved.name or key, "VarHandleOp", dtype=encode_attribute(dtype, "type"))
            self._nodes[variable].attr["shape"].shape.CopyFrom(saved.shape)
        self._handles.add(variable)
        texts = [self._constant("key", text, np.dtype(object)) for text in (b"", [key.encode()], [b""])]
        restored = self._add("restore", "RestoreV2", *texts, dtypes=encode_attribute([dtype], "list(type)"))
        assign = self._add("assign", "AssignVariableOp", variable, restored, dtype=encode_attribute(dtype, "type"))
        self.assignments.append(assign)
        return variable

    def _is_free_handle(self, name: str, saved: Message) -> bool:
        """Names can repeat, so this may be another variable's node. It serves all the same, and keeps the name."""
        node = self._nodes.get(name)
        if node is None or node.op != "VarHandleOp" or name in self._handles:
            return False
        return bool(node.attr["dtype"].type == saved.dtype and node.attr["shape"].shape == saved.shape)

    def _constant(self, name: str, value: object, dtype: np.dtype) -> str:
        tensor = encode_attribute(np.array(value, dtype), "tensor")
        return self._add(name, "Const", dtype=encode_attribute(dtype, "type"), value=tensor)

    def _add(self, stem: str, op: str, *inputs: str, **attributes: Message) -> str:
        name = stem
        while name in self._nodes:
            name = f"{stem}_{len(self._nodes)}" if name == stem else name + "_"
        self._nodes[name] = self._meta.graph_def.node.add(name=name, op=op, input=inputs, attr=attributes)
        return name


def _describe(info: Message, tensor: str, spec: Message) -> None:
    info.name = tensor
    info.dtype = spec.dtype
    info.tensor_shape.CopyFrom(spec.shape)
