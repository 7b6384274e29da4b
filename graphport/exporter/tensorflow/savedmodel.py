"""A SavedModel with a `serving_default` signature, whose weights are resource variables in a checkpoint."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport import atomic, progress
from graphport.exporter.tensorflow import names, weights
from graphport.exporter.tensorflow.kernels import dtype_of
from graphport.exporter.tensorflow.model import Model, assemble, serialize
from graphport.exporter.tensorflow.nodes import array_of, static_shape
from graphport.exporter.tensorflow.scope import Ref, Scope
from graphport.formats import SAVED_MODEL_FILES
from graphport.ir import Graph, values
from graphport.schemas.tensorflow import messages
from graphport.schemas.tensorflow.bundle import write_bundle
from graphport.schemas.tensorflow.dtypes import encode_dtype
from graphport.schemas.tensorflow.messages import Message
from graphport.schemas.tensorflow.tensors import encode_shape

# The files that describe the model that is being replaced. Any other file in its folder is the user's.
_SUPERSEDED = re.compile(
    r"saved_model\.(pb|pbtxt|cpb)|fingerprint\.pb|keras_metadata\.pb|debug/saved_model_debug_info\.pb"
    r"|variables/variables\.(index|data-\d{5}-of-\d{5})"
)


def build(graph: Graph) -> Callable[[Path], None]:
    saved = messages.SavedModel(saved_model_schema_version=1)
    meta = saved.meta_graphs.add(meta_info_def={"tags": ["serve"]})
    main = graph.model.graph
    reads: dict[str, str] = {}

    def read(scope: Scope, name: str, value: ir.Value) -> Ref:
        dtype = dtype_of(value)
        reads[name] = scope.names.new(f"{name}/Read/ReadVariableOp")
        scope.add(name, "VarHandleOp", dtype=dtype, shape=static_shape(value), shared_name=name)
        scope.add(reads[name], "ReadVariableOp", [name], dtype=dtype)
        return Ref(reads[name], dtype)

    nodes = names.Names()
    ports = dict.fromkeys(port.name for port in (*graph.inputs, *graph.outputs))
    model = assemble(graph, meta.graph_def, {port: (nodes.new(port), 0) for port in ports}, read)
    if model.stored:
        _add_saver(meta, model, reads)
    keys = names.input_keys([str(value.name) for value in main.inputs])
    signature = meta.signature_def["serving_default"]
    signature.method_name = "tensorflow/serving/predict"
    for value in main.inputs:
        signature.inputs[keys[str(value.name)]].CopyFrom(_tensor_info(model, value))
    for value in main.outputs:
        signature.outputs[str(value.name)].CopyFrom(_tensor_info(model, value))

    def write(path: Path) -> None:
        _write(saved, model, path)
        names.report(keys, keys.__getitem__)

    return write


def _tensor_info(model: Model, value: ir.Value) -> Message:
    dtype = encode_dtype(dtype_of(value))
    shape = encode_shape(static_shape(value))
    return messages.TensorInfo(name=model.tensor_name(str(value.name)), dtype=dtype, tensor_shape=shape)


def _add_saver(meta: Message, model: Model, reads: dict[str, str]) -> None:
    """The nodes that restore and save the variables, and the collections that tell Python about them."""
    scope = model.scope
    keys = list(model.stored)

    def add(stem: str, op_type: str, *inputs: str, **attributes: Any) -> str:
        return str(scope.add(scope.names.new(f"save/{stem}"), op_type, inputs, **attributes).name)

    def strings(texts: Any) -> str:
        return scope.constant(values.as_bytes(np.array(texts, object))).name

    prefix = add("Const", "PlaceholderWithDefault", strings("model"), dtype=values.STRING, shape=())
    whole = strings([""])
    assignments = []
    for key, value in model.stored.items():  # one op each, so that TensorFlow need not hold every tensor twice
        restored = add("RestoreV2", "RestoreV2", prefix, strings([key]), whole, dtypes=[dtype_of(value)])
        assignments.append(add("AssignVariableOp", "AssignVariableOp", key, restored, dtype=dtype_of(value)))
        variable = messages.VariableDef(
            variable_name=f"{key}:0",
            initializer_name=assignments[-1],
            snapshot_name=f"{reads[key]}:0",
            is_resource=True,
            trainable=weights.is_trainable(value),
        )
        for collection in ("variables", "trainable_variables")[: 1 + variable.trainable]:
            meta.collection_def[collection].bytes_list.value.append(variable.SerializeToString())
    dtypes = [dtype_of(value) for value in model.stored.values()]
    save = add("SaveV2", "SaveV2", prefix, strings(keys), strings([""] * len(keys)), *reads.values(), dtypes=dtypes)
    meta.saver_def.filename_tensor_name = f"{prefix}:0"
    meta.saver_def.save_tensor_name = add("control_dependency", "Identity", prefix, f"^{save}", T=values.STRING) + ":0"
    meta.saver_def.restore_op_name = add("restore_all", "NoOp", *(f"^{name}" for name in assignments))
    meta.saver_def.version = messages.SaverDef.V2


def _write(saved: Message, model: Model, path: Path) -> None:
    names_file = path.name.lower() in SAVED_MODEL_FILES
    folder = path.parent if names_file else path
    as_text = names_file and path.suffix.lower() == ".pbtxt"
    with atomic.new_folder(folder) as draft:
        atomic.require_replaceable(folder, SAVED_MODEL_FILES)
        (draft / "variables").mkdir()
        if model.stored:
            tensors = progress.track(model.stored.items(), "Writing weights")
            write_bundle(draft / "variables" / "variables", ((key, array_of(value)) for key, value in tensors))
        (draft / SAVED_MODEL_FILES[as_text]).write_bytes(serialize(saved, as_text))
        if folder.exists():
            _link_others(folder, draft)


def _link_others(folder: Path, draft: Path) -> None:
    """Give the new folder whatever the old one holds besides its model."""

    def superseded(parent: str, entries: list[str]) -> list[str]:
        return [name for name in entries if _SUPERSEDED.fullmatch(Path(parent, name).relative_to(folder).as_posix())]

    shutil.copytree(folder, draft, symlinks=True, ignore=superseded, copy_function=os.link, dirs_exist_ok=True)
