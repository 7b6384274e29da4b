"""Ops that are differentiated through their spelling in simpler ops."""

from collections.abc import Sequence

import onnx_ir as ir

from graphport.autodiff.driver import or_zeros, pullback
from graphport.autodiff.registry import Gradients, definition, gradient
from graphport.errors import NotDifferentiable
from graphport.ir import Array, Tensor
from graphport.maths import recurrent, sampling
from graphport.maths.fused_cells import gru_cells_bp, lstm_cells_bp, rnn_cells_bp
from graphport.maths.quantization import fake_quant_gradients
from graphport.schemas import layers
from graphport.schemas.gradients import apply_backward

definition("RNN")(recurrent.rnn)
definition("GRU")(recurrent.gru)
definition("LSTM")(recurrent.fused_lstm)

definition("GridSample")(sampling.grid_sample)
definition("AffineGrid")(sampling.affine_grid)
definition("DeformConv")(sampling.deform_conv)
definition("RoiAlign")(sampling.roi_align)
definition("MaxRoiPool")(sampling.max_roi_pool)


@gradient("custom_gradient")
def custom_gradient(g: Tensor, out: Tensor, *inputs: Tensor, backward: Array) -> Gradients:
    return apply_backward(backward, g, inputs)


@gradient("prevent_gradient")
def prevent_gradient(g: Tensor, out: Tensor, x: Tensor, *, node: ir.Node) -> Gradients:
    advice = (
        "The model's author replaced or forbade this gradient, and the file does not hold another. "
        "A SavedModel keeps the function of a tf.custom_gradient with one result, and so does a .gport made from it."
    )
    raise NotDifferentiable({"PreventGradient": [str(node.name)]}, advice)


@gradient("lstm_cells", several=True)
def lstm_cells(
    gs: list[Tensor | None], outs: list[Tensor], given: Tensor, r: Tensor, h: Tensor, c: Tensor, *valid: Tensor
) -> Gradients:
    y, _, _, gates, cells = outs
    return lstm_cells_bp(gates, r, h, c, y, cells, *or_zeros(gs[:3], outs), *valid)


@gradient("gru_cells", several=True)
def gru_cells(
    gs: list[Tensor | None],
    outs: list[Tensor],
    given: Tensor,
    r: Tensor,
    bias: Tensor,
    h: Tensor,
    *valid: Tensor,
    resets_late: bool,
) -> Gradients:
    y, _, gates = outs
    return gru_cells_bp(gates, r, h, y, *or_zeros(gs[:2], outs), *valid, resets_late=resets_late)


@gradient("rnn_cells", several=True)
def rnn_cells(
    gs: list[Tensor | None], outs: list[Tensor], given: Tensor, r: Tensor, h: Tensor, *valid: Tensor, relu: bool
) -> Gradients:
    return rnn_cells_bp(outs[0], r, h, *or_zeros(gs, outs), *valid, relu=relu)


@gradient("dot_product_attention")
def dot_product_attention(g: Tensor, out: Tensor, *inputs: Tensor, scale: float, wanted: Sequence[bool]) -> Gradients:
    if any(wanted[3:]):  # a learnt bias needs the gradient of every score
        return pullback(lambda: layers.dot_product_attention.body(*inputs, scale=scale), [g], inputs)
    return layers.dot_product_attention_bp(*inputs[:3], g, *inputs[3:], scale=scale)


@gradient("fake_quant")
def fake_quant(g: Tensor, out: Tensor, x: Tensor, least: Tensor, most: Tensor, *, bits: int, narrow: bool) -> Gradients:
    return fake_quant_gradients(g, x, least, most, bits, narrow)


@gradient("floor_through")
def floor_through(g: Tensor, out: Tensor, x: Tensor) -> Gradients:
    return (g,)
