"""Bilinear resizing, whose last bit matters where the result is rounded down or compared with a whole number."""

from __future__ import annotations

import onnx_ir as ir

from graphport.ir import Tensor, channels_first, channels_last, values, vector
from graphport.ir.rewrite import inputs_of
from graphport.ir.rules import op_set
from graphport.maths.resize import Alignment, exact_bilinear
from graphport.passes.flow import MOVING, reaches
from graphport.passes.legalize.repairs.registry import input_of, repairs
from graphport.passes.patterns import small_constant

_ARITHMETIC = MOVING | op_set("Abs Add Clip Div Max Min Mul Neg Relu Sub")
_COMPARISONS = op_set("Equal Greater GreaterOrEqual Less LessOrEqual")
_ALIGNMENTS = {alignment.value for alignment in Alignment}


def _is_plain_bilinear(node: ir.Node) -> bool:
    """Whether it resizes the last two of four axes, by the ratio of their sizes."""
    settings = node.attributes
    is_plain = (
        settings.get_string("mode") == "linear"
        and settings.get_string("coordinate_transformation_mode", "half_pixel") in _ALIGNMENTS
        and settings.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
        and not settings.get_int("antialias")
        and "axes" not in settings
    )
    y = node.outputs[0]
    old = inputs_of(node)[0].known_shape
    new = values.shape_of(y)
    if not is_plain or y.dtype != ir.DataType.FLOAT or not old or not new or len(old) != 4 or old[:2] != new[:2]:
        return False
    scales = small_constant(input_of(node, 2))
    if scales is not None and scales.size:
        return bool((scales % 1 == 0).all())
    return input_of(node, 3) is not None


def _steps_at_whole_numbers(node: ir.Node, position: int) -> bool:
    if node.op_type == "Cast":
        dtype = node.outputs[0].dtype
        return dtype is not None and dtype.is_integer()
    if node.op_type in _COMPARISONS:
        threshold = small_constant(node.inputs[1 - position], 1)
        return threshold is not None and bool(((threshold % 1 == 0) & (threshold != 0)).any())  # 0 stays exact
    return node.op_type in ("Ceil", "Floor")


def _has_a_telling_last_bit(node: ir.Node) -> bool:
    def carries(user: ir.Node, _: int) -> bool:
        return user.op_type in _ARITHMETIC

    return _is_plain_bilinear(node) and reaches(node.outputs[0], _steps_at_whole_numbers, carries)


@repairs("Resize", when=_has_a_telling_last_bit)
def _bilinear(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    """Its four weights need not sum to 1, so an even 255 becomes 254.99998."""
    if scales is not None and scales.known is not None and scales.known.size:
        size = x.dims(2) * vector(scales.known[2:])
    else:
        assert sizes is not None
        size = sizes[2:]
    return channels_first(exact_bilinear(channels_last(x), size, Alignment(coordinate_transformation_mode)))
