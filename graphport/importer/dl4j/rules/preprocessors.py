"""The preprocessors, which reshape between kinds of layer. Rows that come from a series go step by step."""

from __future__ import annotations

from collections.abc import Sequence

from graphport.importer.dl4j.driver import RULES
from graphport.importer.dl4j.rules.core import require_rank, whole_numbers
from graphport.importer.dl4j.rules.recurrent import as_series, steps_first
from graphport.ir import Tensor, vector
from graphport.maths.operands import checked_sizes
from graphport.maths.windows import Layout

_DERIVED = ["product", "shape"]


@RULES.on("CnnToFeedForwardPreProcessor")
def flatten_images(x: Tensor, *, numChannels: int, inputHeight: int, inputWidth: int, layout: Layout) -> Tensor:
    return _flattened(x, numChannels, [inputHeight, inputWidth], layout is Layout.CHANNELS_FIRST)


@RULES.on("Cnn3DToFeedForwardPreProcessor")
def flatten_volumes(
    x: Tensor, *, numChannels: int, inputDepth: int, inputHeight: int, inputWidth: int, ncdhw: bool = True
) -> Tensor:
    return _flattened(x, numChannels, [inputDepth, inputHeight, inputWidth], ncdhw)


def _sample(channels: int, spatial: Sequence[int], is_channels_first: bool = True) -> list[int]:
    sizes = [channels, *spatial] if is_channels_first else [*spatial, channels]
    return whole_numbers(sizes, len(sizes), least=0)


def _flattened(x: Tensor, channels: int, spatial: Sequence[int], is_channels_first: bool) -> Tensor:
    if x.rank == 2:
        return x
    sample = _sample(channels, spatial, is_channels_first)
    require_rank(x, len(sample) + 1)
    if not any(sample):  # then Deeplearning4j takes any size
        return x.reshape(x.dim(0), x.dims(1).prod())
    x = checked_sizes(x, x.dims(1), vector(sample), f"each sample must have the shape {' x '.join(map(str, sample))}")
    return x.reshape(x.dim(0), vector(sample).prod())


@RULES.on("FeedForwardToCnnPreProcessor", ignores=_DERIVED)
def to_images(x: Tensor, *, numChannels: int, inputHeight: int, inputWidth: int) -> Tensor:
    return x if x.rank == 4 else x.reshape(x.dim(0), _sample(numChannels, [inputHeight, inputWidth]))


@RULES.on("FeedForwardToCnn3DPreProcessor", ignores=_DERIVED)
def to_volumes(
    x: Tensor, *, numChannels: int, inputDepth: int, inputHeight: int, inputWidth: int, ncdhw: bool = True
) -> Tensor:
    if x.rank == 5:
        return x
    return x.reshape(x.dim(0), _sample(numChannels, [inputDepth, inputHeight, inputWidth], ncdhw))


@RULES.on("RnnToFeedForwardPreProcessor")
def series_to_rows(x: Tensor, *, layout: Layout) -> Tensor:
    if x.rank == 2:
        return x
    steps = steps_first(x, layout)
    return steps.reshape(steps.dim(0) * steps.dim(1), steps.dim(2))


@RULES.on("FeedForwardToRnnPreProcessor")
def rows_to_series(x: Tensor, *, network_input: Tensor, layout: Layout) -> Tensor:
    require_rank(x, 2)
    return as_series(x.reshape(-1, network_input.dim(0), x.dim(1)), layout)


@RULES.on("RnnToCnnPreProcessor", ignores=_DERIVED)
def series_to_images(x: Tensor, *, numChannels: int, inputHeight: int, inputWidth: int, layout: Layout) -> Tensor:
    rows = series_to_rows(x, layout=layout)
    return to_images(rows, numChannels=numChannels, inputHeight=inputHeight, inputWidth=inputWidth)


@RULES.on("CnnToRnnPreProcessor", ignores=_DERIVED)
def images_to_series(
    x: Tensor, *, network_input: Tensor, numChannels: int, inputHeight: int, inputWidth: int, layout: Layout
) -> Tensor:
    rows = x.reshape(x.dim(0), vector(_sample(numChannels, [inputHeight, inputWidth])).prod())
    return rows_to_series(rows, network_input=network_input, layout=layout)
