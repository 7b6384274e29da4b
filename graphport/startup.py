"""Spares the command line needless work: a quarter of a second goes on sympy, which `onnx_ir` imports for nothing."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

is_command = False  # whether this process runs one command and ends, which frees everything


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
