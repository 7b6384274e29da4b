"""The ops that graphport knows, read from the declarations and rules themselves."""

from __future__ import annotations

from typing import Any

from graphport.importer import tensorflow
from graphport.ir.own import OWN_OPS


def catalogue() -> dict[str, Any]:
    imported = tensorflow.supported_ops()
    own = [
        {
            "name": name,
            "onnx": None,
            "tensorflow": declared.tensorflow,
            "backprop": declared.backprop,
            "lowers": declared.compute is None,
            "summary": (declared.body.__doc__ or "").partition("\n")[0],
        }
        for name, declared in sorted(OWN_OPS.items())
    ]
    return {"own": own, "tensorflow_import": imported}
