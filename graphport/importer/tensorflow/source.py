"""One TensorFlow model as its files give it: the graph, and what is kept beside it."""

import contextlib
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from graphport.errors import InvalidInput, InvalidModel, Unsupported
from graphport.importer.folder import stays_beside
from graphport.importer.tensorflow.library import Library
from graphport.importer.tensorflow.objects import Caller, named_functions
from graphport.importer.tensorflow.program import Ref, parse_ref
from graphport.importer.tensorflow.traces import choose_trace
from graphport.schemas.tensorflow import messages
from graphport.schemas.tensorflow.bundle import Bundle
from graphport.schemas.tensorflow.dtypes import decode_dtype
from graphport.schemas.tensorflow.messages import Message
from graphport.schemas.tensorflow.tensors import Shape, decode_shape
from graphport.sources import Contents

VARIABLE_OPS = frozenset({"VarHandleOp", "Variable", "VariableV2"})

_INIT_SIGNATURE = "__saved_model_init_op"
_OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"


class Endpoint(NamedTuple):
    """An input or output of a signature."""

    ref: Ref
    dtype: np.dtype | None
    shape: Shape


class Signature(NamedTuple):
    inputs: dict[str, Endpoint]
    outputs: dict[str, Endpoint]
    defaults: Mapping[str, Message]  # a TensorProto for each input that may be left out


class Source:
    def __init__(
        self, graph: Message, file: Contents, path: Path, meta: Message | None = None, prefix: Path | None = None
    ) -> None:
        """`file` holds the graph's file, at `path`. The checkpoint's files are `prefix` with their extensions."""
        self.graph = graph
        self.file = file
        self.meta = messages.MetaGraphDef() if meta is None else meta
        self.library = Library(graph, self.meta.object_graph_def)
        self._path = path
        self._prefix = prefix
        self._assignments: list[str] = []  # of the variables that a function without a signature captures
        if not graph.node:
            raise InvalidModel("The graph has no nodes")

    # Signatures

    @cached_property
    def signature_keys(self) -> list[str]:
        """Those in the file."""
        return sorted(key for key in self.meta.signature_def if not key.startswith("__saved_model_"))

    @cached_property
    def functions(self) -> dict[str, Message]:
        """What a TensorFlow 2 SavedModel can be called as, besides its signatures."""
        return named_functions(self.meta.object_graph_def)

    @property
    def default_signature(self) -> str | None:
        choices = self.signature_keys or list(self.functions)
        default = "serving_default" if self.signature_keys else "__call__"
        if default in choices:
            return default
        return choices[0] if len(choices) == 1 else None

    @property
    def names_no_outputs(self) -> bool:
        """Whether this is a TensorFlow 2 SavedModel without signatures, whose main graph only restores and saves."""
        return bool(self.meta.object_graph_def.nodes) and not self.signature_keys

    def choose_signature(self, key: str | None) -> str | None:
        """The key given, or the default. None for a graph that has no such thing, whose outputs are guessed."""
        if key is None and not self.signature_keys and not self.names_no_outputs:
            return None
        key = key or self.default_signature
        if key in self.signature_keys:
            return key
        name, _, number = (key or "").partition("#")
        if key and name in self.functions and (not number or number.isdecimal()):
            if key not in self.meta.signature_def:
                self._add_signature(key, name, int(number) if number else None)
            return key
        raise InvalidInput(self._no_such_signature(key))

    def _add_signature(self, key: str, function: str, number: int | None) -> None:
        trace = choose_trace(function, self.functions[function], self.meta.object_graph_def, number)
        objects = enumerate(self._saved_objects())
        keys = {number: saved.attributes[0].checkpoint_key for number, saved in objects if saved.attributes}
        caller = Caller(self.meta, self.library.nodes, keys)
        caller.add_signature(key, trace)
        self._assignments += caller.assignments

    def _no_such_signature(self, key: str | None) -> str:
        choices = [*self.signature_keys, *self.functions]
        if choices:
            listed = textwrap.shorten(", ".join(choices), 400, placeholder=" ...")
            return f"The model has no signature {key or 'serving_default'!r}; --signature can be {listed}"
        if key is not None:
            return f"The model has no signature {key!r}; it has none"
        return (
            "This SavedModel has no signatures or functions, so nothing says what to compute. Save it with "
            "model.export(path), or tf.saved_model.save(model, path, signatures=function.get_concrete_function(...))"
        )

    def signature(self, key: str) -> Signature:
        proto = self.meta.signature_def[key]
        return Signature(dict(_endpoints(proto.inputs)), dict(_endpoints(proto.outputs)), proto.defaults)

    # Variables

    @cached_property
    def has_variables(self) -> bool:
        return any(proto.op in VARIABLE_OPS for proto in self.graph.node)

    @cached_property
    def bundle(self) -> Bundle:
        if self._prefix is None:
            raise Unsupported("a GraphDef comes without the values of its variables; give the checkpoint's .meta file")
        if self._prefix.is_file() and not Path(f"{self._prefix}.index").exists():
            raise Unsupported(
                f"{self._prefix.name} is a checkpoint in the single-file format of TensorFlow 0.11; "
                "restore it and save it again with tf.compat.v1.train.Saver"
            )
        return Bundle(self._prefix)

    @property
    def restores_by_name(self) -> bool:
        """Whether this is a checkpoint's graph without a saver, for which TensorFlow would make the default one."""
        has_saver = bool(self.meta.saver_def.restore_op_name)
        return not has_saver and self._prefix is not None and Path(f"{self._prefix}.index").exists()

    def is_trainable(self, node: str, key: str) -> bool | None:
        """For the variable of this node, saved under this key. None if the file does not say."""
        if not self.meta.object_graph_def.nodes and "variables" not in self.meta.collection_def:
            return None
        return node not in self._untrainable and key not in self._untrainable

    @cached_property
    def frozen_variables(self) -> frozenset[str]:
        """The constants that were variables before the graph was frozen, as far as their readers' names tell."""
        readers = (n for n in self.graph.node if n.op == "Identity" and re.search("/read$|ReadVariableOp", n.name))
        return frozenset(parse_ref(text)[0] for reader in readers for text in reader.input[:1])

    @cached_property
    def _untrainable(self) -> set[str]:
        if objects := self.meta.object_graph_def.nodes:
            frozen = [saved for ours, saved in zip(objects, self._saved_objects()) if not ours.variable.trainable]
            return {attribute.checkpoint_key for saved in frozen for attribute in saved.attributes}
        with _naming_damage():
            return self._variable_names("variables") - self._variable_names("trainable_variables")

    def _saved_objects(self) -> Sequence[Message]:
        """The checkpoint's copy of the object graph, which is numbered alike and has the variables' keys."""
        with _naming_damage():
            saved = self.bundle.get(_OBJECT_GRAPH_KEY, np.array(b"", object)).item()
            return list(messages.TrackableObjectGraph.FromString(saved).nodes)

    def _variable_names(self, collection: str) -> set[str]:
        protos = map(messages.VariableDef.FromString, self._collection(collection).bytes_list.value)
        return {parse_ref(proto.variable_name)[0] for proto in protos}

    # What TensorFlow runs on loading

    @property
    def setup_feeds(self) -> dict[Ref, str]:
        """The file names that the restore and init ops are fed."""
        assets = list(self.meta.asset_file_def)
        try:
            packed = self._collection("saved_model_assets").any_list.value
            assets += [messages.AssetFileDef.FromString(asset.value) for asset in packed]
        except DecodeError:
            raise InvalidModel("The list of the model's assets is damaged") from None
        feeds = {parse_ref(asset.tensor_info.name): asset.filename for asset in assets}
        return {parse_ref(self.meta.saver_def.filename_tensor_name): "checkpoint", **feeds}

    @property
    def setup_targets(self) -> list[list[str]]:
        """The nodes that restore the variables, then those that fill the tables."""
        restore = [self.meta.saver_def.restore_op_name]
        if _INIT_SIGNATURE in self.meta.signature_def:
            init = sorted(info.name for info in self.meta.signature_def[_INIT_SIGNATURE].outputs.values())
        else:
            collections = map(self._collection, ("saved_model_main_op", "legacy_init_op", "table_initializer"))
            init = next((list(found.node_list.value) for found in collections if found.node_list.value), [])
        if self._prefix is None:  # a GraphDef does not say, but freezing can keep the tables' initializers
            init = [n.name for n in self.graph.node if n.op.startswith("InitializeTable") or self._fills_table(n)]
        return [_node_names(restore), _node_names(self._assignments), _node_names(init)]

    def asset(self, filename: str) -> Path:
        """The file that a table is read from. Only the model's own folder is searched, wherever it was at first."""
        given = PurePosixPath(filename.replace("\\", "/"))
        folder = self._path.parent
        inside = folder / "assets" if (folder / "assets").is_dir() else folder
        is_absolute = given.is_absolute() or ":" in filename  # a drive letter or a URL
        path = inside / (given.name if is_absolute else given)
        if ".." in given.parts or "\0" in filename or not stays_beside(self._path, path):
            raise InvalidModel(f"the asset {filename!r} lies outside the model's folder")
        if not path.is_file():
            raise InvalidModel(f"the asset {filename!r} is missing: there is no file {path}")
        return path

    def _fills_table(self, proto: Message) -> bool:
        """An import into a table that cannot change afterwards, as opposed to the restoring of one that can."""
        if not proto.op.startswith("LookupTableImport") or not proto.input:
            return False
        table = self.library.nodes.get(parse_ref(proto.input[0])[0])
        return table is not None and table.op.startswith("HashTable")

    def _collection(self, name: str) -> Message:
        return self.meta.collection_def.get(name, messages.CollectionDef())


@contextlib.contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except (DecodeError, TypeError, ValueError):
        raise InvalidModel("the list of the model's variables is damaged") from None


def _node_names(tensors: Sequence[str]) -> list[str]:
    return [parse_ref(name)[0] for name in tensors if name]


def _natural_order(key: str) -> str:
    """Sorts "output_2" before "output_10"."""
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(20), key)
    return padded + key


def _endpoints(infos: Mapping[str, Message]) -> Iterator[tuple[str, Endpoint]]:
    """Sorted by key, since the file keeps no order. A sparse or ragged tensor is given as its dense parts."""
    for key in sorted(infos, key=_natural_order):
        info = infos[key]
        if info.HasField("coo_sparse"):
            for part in "indices", "values", "dense_shape":
                yield f"{key}_{part}", Endpoint(parse_ref(getattr(info.coo_sparse, f"{part}_tensor_name")), None, None)
        elif info.HasField("composite_tensor"):
            yield from _endpoints({f"{key}_{k}": part for k, part in enumerate(info.composite_tensor.components)})
        else:
            shape = decode_shape(info.tensor_shape) if info.HasField("tensor_shape") else None
            dtype = decode_dtype(info.dtype) if info.dtype else None
            yield key, Endpoint(parse_ref(info.name), dtype, shape)
