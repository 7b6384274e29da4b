"""Reads the models of Keras 2.0 to 3, without Keras.

`files` opens a model, `config` reads its layers and `weights` finds theirs. `unfolding` turns them into one program
with explicit masks, and `driver` runs that through the rules in `layers/` and `ops/`.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from pathlib import Path

from graphport.importer.keras.custom import CustomLayers
from graphport.importer.keras.driver import KerasDriver
from graphport.importer.keras.files import ModelFile, open_model
from graphport.importer.keras.registry import RULES
from graphport.importer.keras.unfolding import unfold
from graphport.importer.selection import Selection
from graphport.importer.summary import Summary, summarize_program, with_imported_ports
from graphport.ir import Graph
from graphport.ir.rules import load_rules

_HELPERS = ("mask.", "steps.")  # the nodes that unfolding adds

load_rules(f"{__name__}.layers")
load_rules(f"{__name__}.ops")


def read(path: Path, format: str, selection: Selection) -> Graph:
    custom = CustomLayers(selection.custom_layers)
    return import_model(open_model(path, custom.claims), custom, selection)


def summarize(path: Path, format: str, selection: Selection) -> Summary:
    custom = CustomLayers(selection.custom_layers)
    return summarize_model(open_model(path, custom.claims), custom, selection)


def import_model(saved: ModelFile, custom: CustomLayers, selection: Selection) -> Graph:
    return KerasDriver(saved, custom).read(unfold(saved.model, saved.version, custom), selection)


def summarize_model(saved: ModelFile, custom: CustomLayers, selection: Selection) -> Summary:
    program = unfold(saved.model, saved.version, custom)
    summary = summarize_program(program)
    layers = Counter({kind: count for kind, count in summary.ops.items() if not kind.startswith(_HELPERS)})
    summary = dataclasses.replace(summary, ops=layers, producer=saved.producer)
    return with_imported_ports(summary, lambda: KerasDriver(saved, custom).read(program, selection))


def supported_ops() -> list[str]:
    """The layers, ops and functions that can be imported, sorted."""
    return sorted(kind for kind in RULES if not kind.startswith(_HELPERS))
