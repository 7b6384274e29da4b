"""A SavedModel with a `serving_default` signature, whose weights are resource variables in a checkpoint."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphport import atomic, progress
from graphport.exporter.inputs import signatures
from graphport.exporter.request import Translation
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
from graphport.schemas.tensorflow.tensors import encode_shape, encode_tensor

# The files that describe the model that is being replaced. Any other file in its folder is the user's.
_SUPERSEDED = re.compile(
    r"saved_model\.(pb|pbtxt|cpb)|fingerprint\.pb|keras_metadata\.pb|debug/saved_model_debug_info\.pb"
    r"|variables/variables\.(index|data-\d{5}-of-\d{5})"
)


def build(graph: Graph) -> Translation:
    main = graph.model.graph
    saved = messages.SavedModel(saved_model_schema_version=1)
    meta = saved.meta_graphs.add(meta_info_def={"tags": ["serve"]})
    node_names = names.Names()
    ports = dict.fromkeys(str(value.name) for value in (*main.inputs, *main.outputs))
    slots = {port: names.Slot(node_names.new(port)) for port in ports}
    saver = _Saver(meta)
    model = assemble(graph, meta.graph_def, slots, saver.add_variable)
    if model.stored:
        saver.finish(model)
    keys = names.input_keys([str(value.name) for value in main.inputs])
    for name, inputs in signatures(graph).items():
        keyed = {keys[str(value.name)]: value for value in inputs}
        _describe(meta.signature_def[name], model, keyed, main.outputs)
    renamed = names.changed(keys)

    def write(path: Path) -> None:
        _write(saved, model, path)
        names.report(renamed)

    return Translation(write, input_names=renamed)


def _describe(signature: Message, model: Model, inputs: Mapping[str, ir.Value], outputs: Sequence[ir.Value]) -> None:
    signature.method_name = "tensorflow/serving/predict"
    for key, value in inputs.items():
        signature.inputs[key].CopyFrom(_tensor_info(model, value))
        if value.is_initializer():  # TensorFlow Serving feeds these where a request has none
            signature.defaults[key].CopyFrom(encode_tensor(array_of(value)))
    for value in outputs:
        signature.outputs[str(value.name)].CopyFrom(_tensor_info(model, value))


def _tensor_info(model: Model, value: ir.Value) -> Message:
    dtype = encode_dtype(dtype_of(value))
    shape = encode_shape(static_shape(value))
    return messages.TensorInfo(name=model.tensor_name(str(value.name)), dtype=dtype, tensor_shape=shape)


class _Saver:
    """The variables, the nodes that restore and save them, and the collections that tell Python about them."""

    def __init__(self, meta: Message) -> None:
        self._meta = meta
        self._reads: dict[str, str] = {}  # the node that reads each variable

    def add_variable(self, scope: Scope, name: str, value: ir.Value) -> Ref:
        dtype = dtype_of(value)
        self._reads[name] = scope.names.new(f"{name}/Read/ReadVariableOp")
        scope.add(name, "VarHandleOp", dtype=dtype, shape=static_shape(value), shared_name=name)
        scope.add(self._reads[name], "ReadVariableOp", [name], dtype=dtype)
        return Ref(self._reads[name], dtype)

    def finish(self, model: Model) -> None:
        scope = model.scope
        default = _strings(scope, "model")
        prefix = _add(scope, "Const", "PlaceholderWithDefault", [default], dtype=values.STRING, shape=())
        unsliced = _strings(scope, [""])
        assignments = []
        for key, value in model.stored.items():  # one op each, so that TensorFlow need not hold every tensor twice
            dtype = dtype_of(value)
            restored = _add(scope, "RestoreV2", "RestoreV2", [prefix, _strings(scope, [key]), unsliced], dtypes=[dtype])
            assignments.append(_add(scope, "AssignVariableOp", "AssignVariableOp", [key, restored], dtype=dtype))
            self._collect(key, assignments[-1], weights.is_trainable(value))
        keys = list(model.stored)
        saved = [prefix, _strings(scope, keys), _strings(scope, [""] * len(keys)), *self._reads.values()]
        save = _add(scope, "SaveV2", "SaveV2", saved, dtypes=[dtype_of(value) for value in model.stored.values()])
        after_saving = _add(scope, "control_dependency", "Identity", [prefix, f"^{save}"], T=values.STRING)
        saver = self._meta.saver_def
        saver.filename_tensor_name = f"{prefix}:0"
        saver.save_tensor_name = f"{after_saving}:0"
        saver.restore_op_name = _add(scope, "restore_all", "NoOp", [f"^{name}" for name in assignments])
        saver.version = messages.SaverDef.V2

    def _collect(self, key: str, assignment: str, is_trainable: bool) -> None:
        variable = messages.VariableDef(
            variable_name=f"{key}:0",
            initializer_name=assignment,
            snapshot_name=f"{self._reads[key]}:0",
            is_resource=True,
            trainable=is_trainable,
        )
        collections = ["variables", "trainable_variables"] if is_trainable else ["variables"]
        for collection in collections:
            self._meta.collection_def[collection].bytes_list.value.append(variable.SerializeToString())


def _add(scope: Scope, stem: str, op_type: str, inputs: Sequence[str], **attributes: object) -> str:
    return str(scope.add(scope.names.new(f"save/{stem}"), op_type, inputs, **attributes).name)


def _strings(scope: Scope, texts: str | Sequence[str]) -> str:
    return scope.constant(values.as_bytes(np.array(texts, object))).name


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
        (draft / ("saved_model.pbtxt" if as_text else "saved_model.pb")).write_bytes(serialize(saved, as_text))
        if folder.exists():
            _link_others(folder, draft)


def _link_others(folder: Path, draft: Path) -> None:
    """Give the new folder whatever the old one holds besides its model."""

    def superseded(parent: str, entries: list[str]) -> list[str]:
        return [name for name in entries if _SUPERSEDED.fullmatch(Path(parent, name).relative_to(folder).as_posix())]

    shutil.copytree(folder, draft, symlinks=True, ignore=superseded, copy_function=os.link, dirs_exist_ok=True)
