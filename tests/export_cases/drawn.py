"""Seeded random rows for the ops whose attributes have the most corners."""

import numpy as np

from tests.export_cases.one_op import floats, ints, row

END = np.iinfo(np.int64).max


def _slice(rng):
    axes = rng.permutation(3)[: rng.integers(1, 4)]
    starts, ends = rng.choice([*range(-6, 7), 0, 0, END, -END], (2, len(axes)))
    steps = rng.choice([1, 1, 1, 1, 2, -1, -2], len(axes))
    ends[(ends == END) & (steps < 0)] = 9  # onnxruntime takes that for the other end
    return row("Slice", (4, 3, 5), starts, ends, axes, steps)


def _window(rng, rank):
    kernel = rng.integers(1, 4, rank)
    attributes = {"kernel_shape": kernel.tolist(), "strides": rng.integers(1, 4, rank).tolist()}
    if rng.random() < 0.6:
        attributes["pads"] = rng.integers(0, [*kernel, *kernel]).tolist()
    elif (kernel >= attributes["strides"]).all():  # onnxruntime mistreats the others
        attributes["auto_pad"] = str(rng.choice(["SAME_UPPER", "SAME_LOWER"]))
    return attributes


def _sizes(rng):
    return rng.integers(5, 9, rng.choice([1, 2, 2, 2, 3])).tolist()


def _conv(rng):
    spatial = _sizes(rng)
    attributes = _window(rng, len(spatial))
    if "auto_pad" not in attributes:
        attributes["dilations"] = rng.integers(1, 3, len(spatial)).tolist()
    group = int(rng.choice([1, 2, 4]))
    return row("Conv", (2, 4, *spatial), (8, 4 // group, *attributes["kernel_shape"]), (8,), group=group, **attributes)


def _conv_transpose(rng):
    spatial = _sizes(rng)
    attributes = _window(rng, len(spatial))
    if "auto_pad" not in attributes:
        attributes["output_padding"] = rng.integers(0, attributes["strides"]).tolist()
    return row("ConvTranspose", (2, 3, *spatial), (3, 2, *attributes["kernel_shape"]), (2,), **attributes)


def _pool(rng):
    spatial = _sizes(rng)
    attributes = _window(rng, len(spatial))
    if "auto_pad" not in attributes:
        attributes["ceil_mode"] = int(rng.integers(2))
    if rng.random() < 0.5:
        return row("MaxPool", (2, 3, *spatial), **attributes)
    return row("AveragePool", (2, 3, *spatial), count_include_pad=int(rng.integers(2)), **attributes)


def _resize(rng):
    attributes = {
        "mode": str(rng.choice(["nearest", "linear"])),
        "coordinate_transformation_mode": str(rng.choice(["half_pixel", "asymmetric", "align_corners"])),
        "nearest_mode": str(rng.choice(["floor", "round_prefer_floor"])),
    }
    if rng.random() < 0.5:
        return row("Resize", (2, 2, 3, 5), None, floats(1, 1, *rng.choice([2, 4], 2)), **attributes)
    attributes["mode"] = "linear"
    return row("Resize", (2, 2, 3, 5), None, None, ints(2, 2, *rng.integers(1, 9, 2)), **attributes)


def _pad(rng):
    mode = str(rng.choice(["constant", "reflect", "edge"]))
    return row("Pad", (3, 4, 5), rng.integers(-1 if mode == "constant" else 0, 3, 6), mode=mode)


FAMILIES = {draw.__name__.strip("_"): draw for draw in (_slice, _conv, _conv_transpose, _pool, _resize, _pad)}


def drawn(family, count):
    rng = np.random.default_rng(0)
    return [FAMILIES[family](rng) for _ in range(count)]
