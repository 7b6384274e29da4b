"""Runs a model in TensorFlow itself, if that happens to be installed: a check that shares no code with us."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format

from graphport.diagnostics.divergence import Trace
from graphport.errors import GraphportError, InvalidInput, Unsupported
from graphport.importer import identify
from graphport.ir import Array


class TensorFlow:
    FORMATS = ("graphdef", "savedmodel", "checkpoint")

    def __init__(self, path: Path, format: str | None, signature: str | None, tag: str | None) -> None:
        format = identify(path, format)
        if format not in self.FORMATS:
            raise InvalidInput("--reference tensorflow needs one of the models to be a SavedModel, GraphDef or .meta")
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        try:
            import tensorflow as tf
            from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
        except ImportError:
            raise Unsupported("--reference tensorflow needs TensorFlow, which is not installed") from None
        for name in ("absl", "tensorflow"):  # they warn of names that hold a dot, and of what freezing leaves out
            logging.getLogger(name).setLevel(logging.ERROR)
        self._tf = tf
        self._freeze = convert_variables_to_constants_v2
        self._function: Any = None
        self._session = tf.compat.v1.Session(graph=tf.Graph())
        with _reporting():
            if format == "savedmodel":
                self._load_saved_model(path, signature, tag)
            elif format == "checkpoint":
                self._restore_checkpoint(path)
            elif path.suffix.lower() == ".pbtxt":
                self._import(text_format.Parse(path.read_text("utf-8-sig"), tf.compat.v1.GraphDef()))
            else:
                self._import(tf.compat.v1.GraphDef.FromString(path.read_bytes()))

    def run(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Array]:
        with _reporting(InvalidInput):
            if self._function is None:
                return dict(zip(outputs, self._session.run(list(outputs), dict(feeds))))
            results = self._function(**{name: self._tf.constant(array) for name, array in feeds.items()})
            return {name: results[name].numpy() for name in outputs if name in results}  # ours may add state

    def trace(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> Trace:
        """Every numeric tensor on the way to the outputs, outside loops and branches."""
        with _reporting():
            if self._function is not None:
                frozen = self._freeze(self._function, lower_control_flow=False, aggressive_inlining=True)
                self._import(frozen.graph.as_graph_def())
                keys = sorted(self._function.structured_input_signature[1])
                feeds = {tensor.name: feeds[key] for tensor, key in zip(frozen.inputs, keys)}
                outputs = [tensor.name for tensor in frozen.outputs]
            tensors = {tensor.name: tensor for tensor in self._upstream(outputs, feeds)}
            return {name: np.asarray(array) for name, array in self._session.run(tensors, dict(feeds)).items()}

    def _load_saved_model(self, path: Path, signature: str | None, tag: str | None) -> None:
        from graphport.importer.tensorflow.files import saved_model_file

        tags = tag.split(",") if tag else None
        self._model = self._tf.saved_model.load(str(saved_model_file(path).parent), tags)  # it owns the variables
        keys = list(self._model.signatures)
        default = keys[0] if len(keys) == 1 else "serving_default"
        self._function = self._model.signatures[signature or default]

    def _restore_checkpoint(self, path: Path) -> None:
        with self._session.graph.as_default():
            saver = self._tf.compat.v1.train.import_meta_graph(str(path))
            saver.restore(self._session, str(path.with_suffix("")))

    def _import(self, graph_def: Any) -> None:
        with self._session.graph.as_default():
            self._tf.import_graph_def(graph_def, name="")

    def _upstream(self, outputs: Sequence[str], feeds: Mapping[str, Array]) -> Iterator[Any]:
        pending = [self._session.graph.get_tensor_by_name(name) for name in outputs]
        seen = set(outputs)
        while pending:
            tensor = pending.pop()
            if tensor.dtype.is_numpy_compatible:
                yield tensor
            if tensor.name not in feeds and tensor.op.type not in ("Exit", "Merge"):
                new = {source.name: source for source in tensor.op.inputs if source.name not in seen}
                seen.update(new)
                pending += new.values()


@contextlib.contextmanager
def _reporting(kind: type[GraphportError] = Unsupported) -> Iterator[None]:
    try:
        yield
    except GraphportError:
        raise
    except Exception as error:  # TensorFlow raises all kinds
        # A failed op's message has a Python stack between its node and its cause.
        text = re.sub(
            r"defined at \(most recent call last\):\n(\s*(File .*|<stack traces unavailable>)?\n)*", "", str(error)
        )
        raise kind(f"TensorFlow cannot run the model: {' '.join(text.split())[:500]}") from None
