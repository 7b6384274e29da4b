"""Look-ups in hash tables."""

from __future__ import annotations

import hashlib

import numpy as np

from graphport.exporter.tensorflow.ops import after, tf
from graphport.exporter.tensorflow.registry import early_rule
from graphport.ir import Array, Tensor, constant, values

_LONGEST_SCANNED = 64  # keys


@early_rule("ai.onnx.ml.LabelEncoder", ignores=["default_tensor"])
def places_in_table(x: Tensor, *, keys_tensor: Array, values_tensor: Array) -> Tensor | None:
    """A GraphDef cannot name an initializer, so each run fills the table. That costs nothing once it is full."""
    if len(keys_tensor) <= _LONGEST_SCANNED or x.dtype not in (np.int64, values.STRING):
        return None
    # Tables are shared by name across a process, which is right just if their keys are the same.
    digest = hashlib.sha256(repr(keys_tensor.tolist()).encode()).hexdigest()
    table = tf.HashTableV2(key_dtype=x.dtype, value_dtype=np.int64, shared_name=f"places_{digest[:32]}")
    filled = tf.LookupTableImportV2(table, constant(keys_tensor), constant(values_tensor))
    return tf.LookupTableFindV2(table, after(filled, x), constant(len(keys_tensor)))
