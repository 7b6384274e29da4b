"""Spares the command line a quarter of a second: `onnx_ir` imports sympy, which graphport never uses."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any


class _Deferred(ModuleType):
    """Stands for a module, and imports it once something of it is really used."""

    def __getattr__(self, name: str) -> Any:
        if sys.modules.get(self.__name__) is self:  # its importer is only listing functions in a table
            return lambda *arguments: getattr(self, name)(*arguments)
        return getattr(importlib.import_module(self.__name__), name)


def import_onnx_ir() -> None:
    """Import `onnx_ir`. Anything else that imports sympy gets the real one."""
    if "sympy" in sys.modules:
        return
    sys.modules["sympy"] = _Deferred("sympy")
    try:
        importlib.import_module("onnx_ir")
    finally:
        del sys.modules["sympy"]
