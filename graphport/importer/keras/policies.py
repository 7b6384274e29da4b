"""Dtype policies: the precision that a layer computes in, whatever its inputs and weights have."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphport.importer.keras.config import Layer
from graphport.importer.keras.values import dtype_named
from graphport.ir import Tensor, values


@dataclass(frozen=True)
class Policy:
    name: str | None  # such as "float32" or "mixed_float16"; old files give none
    quantization: str | None = None  # such as "int8"

    @classmethod
    def of(cls, layer: Layer) -> Policy:
        given = layer.config.get("dtype")
        if layer.is_function or given is None:
            return cls(None)
        if isinstance(given, dict) and isinstance(given.get("config"), dict):
            fields = given["config"]
            if "mode" in fields:
                return cls(str(fields.get("source_name") or "float32"), str(fields["mode"]))
            given = fields.get("name", given)
        quantization, _, name = str(given).rpartition("_from_")
        return cls(name, quantization or None)

    @property
    def dtype(self) -> np.dtype | None:
        if self.name is None or self.name == "_infer":
            return None
        return dtype_named(self.name.removeprefix("mixed_"))

    def cast(self, x: Tensor) -> Tensor:
        """Only floats are cast, and only to floats."""
        dtype = self.dtype
        if dtype is None or not values.is_float(dtype) or not values.is_float(x.dtype):
            return x
        return x.astype(dtype)
