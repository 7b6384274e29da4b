"""`Reader`: from a table, an image or a folder of images to a model's inputs."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from graphport import sources
from graphport.datasets import images
from graphport.datasets.columns import Column
from graphport.datasets.numerals import is_number
from graphport.datasets.table import Table, listed, read_table
from graphport.datasets.text import Text, tokenized
from graphport.errors import InvalidInput, naming_file, reading
from graphport.ir import Array, Graph, Port, dims, values
from graphport.ir.metadata import PREPARATION

LABEL = "label"  # the target of a folder of images, and of a table unless another is named

_TABLES = (".csv", ".tsv")

_log = logging.getLogger("graphport")


@dataclass(frozen=True)
class Preparation:
    """How files become inputs. A tuned model carries that of its training, so nobody has to repeat it."""

    normalize: str | None = None
    image_size: int | None = None
    columns: list[str] | None = None  # those of a table that feed the model, in order
    tokenizer: str | None = None  # the text of a tokenizer.json

    @staticmethod
    def of(
        graph: Graph,
        normalize: str | None = None,
        image_size: int | None = None,
        columns: list[str] | None = None,
        tokenizer: Path | None = None,
    ) -> Preparation:
        """What is given, and for the rest what the model carries."""
        stored = _stored(graph)
        return Preparation(
            normalize or stored.normalize,
            image_size or stored.image_size,
            columns or stored.columns,
            stored.tokenizer if tokenizer is None else _read_tokenizer(tokenizer),
        )

    def store(self, graph: Graph) -> None:
        settings = {key: value for key, value in asdict(self).items() if value is not None}
        if settings:
            graph.model.metadata_props[PREPARATION] = json.dumps(settings, ensure_ascii=False)


class Reader:
    """`target` names the column to learn, which holds labels or else numbers. `is_ragged` is as for `tokenized`."""

    def __init__(
        self,
        ports: Sequence[Port],
        preparation: Preparation,
        target: str | None = None,
        *,
        has_labels: bool = False,
        is_ragged: bool = False,
    ) -> None:
        self.preparation = preparation  # which comes to hold the columns of the first table
        self._ports = list(ports)
        self._target = target
        self._has_labels = has_labels
        self._is_ragged = is_ragged

    def read(self, path: Path, input: str | None = None) -> dict[str, Column]:
        """A column for each input that the file has data for, or for this one alone, and one for the target."""
        ports = [port for port in self._ports if input in (None, port.name)]
        with naming_file(path):
            if is_table(path):
                return self._from_table(path, ports)
            paths = images.images_in(path) if path.is_dir() else [path]
            if not paths:
                raise InvalidInput(f"The folder holds no images ({', '.join(images.FORMATS)})")
            found = self._from_images(paths, ports)
            if self._target is not None:
                found[self._target] = _folder_labels(path, paths, self._has_labels)
            return found

    def from_texts(self, texts: Sequence[Text]) -> dict[str, Column]:
        if self.preparation.tokenizer is None:
            raise InvalidInput("The model takes numbers, so text needs --tokenizer FILE.json")
        return dict(tokenized(texts, self.preparation.tokenizer, self._ports, self._is_ragged))

    def _from_images(self, paths: Sequence[Path], ports: Sequence[Port]) -> dict[str, Column]:
        fitting = [port for port in ports if images.takes_images(port)]
        if len(fitting) != 1:
            advice = "Say which one is for the images, as NAME=PATH" if fitting else "None takes images"
            raise InvalidInput(f"The model's inputs are {'; '.join(map(str, ports))}. {advice}")
        (port,) = fitting
        settings = self.preparation
        if settings.normalize is None and port.dtype is not None and values.is_float(port.dtype):
            _log.info("The pixels go from 0 to 255; most models from PyTorch need --normalize imagenet")
        return {port.name: images.Images(paths, port, settings.image_size, settings.normalize)}

    def _from_table(self, path: Path, ports: Sequence[Port]) -> dict[str, Column]:
        names = [port.name.removesuffix(":0") for port in ports]
        table = read_table(path, [*names, *(self.preparation.columns or ()), self._target or "text"])
        found = dict[str, Column]()
        used = []
        if self._target is not None:
            used = [table.require(name) for name in _target_columns(table, self._target)]
            found[self._target] = self._targets(table, used)
        unfed = []
        for port, name in zip(ports, names):
            column = table.find(name)
            if column is not None and _width(port) == 1 and self.preparation.tokenizer is None:
                found[port.name] = _gathered(table, [column], port)
                used.append(column)
            else:
                unfed.append(port)
        if unfed:
            columns = self._feature_columns(table, [name for name in table.names if name not in used], unfed[0])
            self.preparation = replace(self.preparation, columns=columns)
            found |= self._from_columns(table, columns, unfed, path.parent)
        return found

    def _targets(self, table: Table, columns: list[str]) -> Array:
        if len(columns) > 1:
            return np.stack([table.numbers(name) for name in columns], 1)
        (name,) = columns
        if not self._has_labels:
            return table.numbers(name)
        labels = table.texts(name)
        if blank := labels.count(""):
            first = table.lines[labels.index("")]
            _log.warning("%d rows have no %s, and count for nothing; the first is line %d", blank, name, first)
        elif table.is_numeric(name):
            return np.array([f"{number:.15g}" for number in table.numbers(name)])
        return np.array(labels)

    def _feature_columns(self, table: Table, left: list[str], port: Port) -> list[str]:
        if self.preparation.columns is not None:
            return [table.require(name) for name in self.preparation.columns]
        if self.preparation.tokenizer is None and port.dtype != values.STRING:
            paths = [name for name in left if images.is_image(Path(table.texts(name)[0]))]
            if paths and images.takes_images(port):
                return paths
            with_numbers = [name for name in left if any(map(is_number, table.texts(name)))]
            return with_numbers if len(with_numbers) == _width(port) else left
        named = table.find("text")
        if named is not None and named in left:
            return [named]
        return [name for name in left if not table.is_numeric(name)]

    def _from_columns(self, table: Table, columns: list[str], ports: list[Port], folder: Path) -> dict[str, Column]:
        """The inputs that no column is named after."""
        if self.preparation.tokenizer is not None:
            if len(columns) not in (1, 2):
                raise InvalidInput(
                    f"Say with --columns which one or two hold the text; there are {listed(table.names)}"
                )
            texts = [table.texts(name) for name in columns]
            return self.from_texts(texts[0] if len(texts) == 1 else list(zip(*texts)))
        if len(columns) == 1 and images.is_image(Path(table.texts(columns[0])[0])):
            return self._from_images([folder / name for name in table.texts(columns[0])], ports)
        if not columns:
            raise InvalidInput(f"No column is left for {ports[0]}; the table has {listed(table.names)}")
        if len(ports) > 1 or _width(ports[0]) not in (None, len(columns)):
            is_text = not all(map(table.is_numeric, columns)) and ports[0].dtype != values.STRING
            advice = "Text needs --tokenizer, and --columns" if is_text else "--columns"
            raise InvalidInput(
                f"The {len(columns)} columns {listed(columns)} do not fit {'; '.join(map(str, ports))}. "
                f"{advice} chooses the ones to use"
            )
        return {ports[0].name: _gathered(table, columns, ports[0])}


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _TABLES


def is_dataset(path: Path) -> bool:
    """Whether `Reader` is for this path, rather than NumPy."""
    return is_table(path) or images.is_image(path) or os.path.isdir(path)  # noqa: PTH112


def _stored(graph: Graph) -> Preparation:
    try:
        stored = Preparation(**json.loads(graph.model.metadata_props.get(PREPARATION, "{}")))
        texts = [stored.normalize or "", stored.tokenizer or "", *(stored.columns or ())]
        if not all(isinstance(text, str) for text in texts) or (stored.image_size or 1) not in range(1, 1 << 14):
            raise ValueError
    except (TypeError, ValueError, RecursionError):
        with naming_file(graph.source):
            raise InvalidInput(f"The model's metadata {PREPARATION!r} is damaged") from None
    return stored


def _read_tokenizer(path: Path) -> str:
    with reading(path, "tokenizer"):
        try:
            return json.dumps(json.loads(bytes(sources.read(path))), ensure_ascii=False, separators=(",", ":"))
        except (ValueError, RecursionError):
            raise InvalidInput("The tokenizer is not JSON; give a tokenizer.json of Hugging Face's") from None


def _folder_labels(folder: Path, paths: Sequence[Path], has_labels: bool) -> Array:
    """Each image's label is the name of the folder that it lies in."""
    if not has_labels:
        raise InvalidInput("Folders give labels, which this loss does not take; list the images and targets in a table")
    for path in paths:
        if path.parent.parent != folder:
            raise InvalidInput(f"The folder must hold a folder of images for each class, but it has {path}")
    return np.array([path.parent.name for path in paths])


def _target_columns(table: Table, target: str) -> list[str]:
    return [target] if table.find(target) else [name.strip() for name in target.split(",")]


def _width(port: Port) -> int | None:
    """How many numbers a sample has."""
    if port.shape is None:
        return None
    return dims.static_size(dims.named(port.shape[1:]))


def _gathered(table: Table, columns: list[str], port: Port) -> Array:
    if port.dtype == values.STRING:
        matrix = np.array([table.texts(name) for name in columns], object).T
    else:
        matrix = np.stack([table.numbers(name) for name in columns], 1)
    if port.shape is None or _width(port) is None:
        return matrix
    return matrix.reshape(len(matrix), *map(int, dims.named(port.shape[1:])))
