"""Ops that are differentiated through their spelling in simpler ops."""

from graphport.autodiff.registry import Gradients, definition, gradient
from graphport.ir import Tensor, zeros_like
from graphport.schemas import recurrent, sampling
from graphport.schemas.lstm import lstm_cells_bp

definition("RNN")(recurrent.rnn)
definition("GRU")(recurrent.gru)
definition("LSTM")(recurrent.fused_lstm)

definition("GridSample")(sampling.grid_sample)
definition("AffineGrid")(sampling.affine_grid)
definition("DeformConv")(sampling.deform_conv)
definition("RoiAlign")(sampling.roi_align)
definition("MaxRoiPool")(sampling.max_roi_pool)


@gradient("lstm_cells", several=True)
def lstm_cells(
    gs: list[Tensor | None], outs: list[Tensor], given: Tensor, r: Tensor, h: Tensor, c: Tensor, *valid: Tensor
) -> Gradients:
    y, _, _, gates, cells = outs
    incoming = [zeros_like(out) if g is None else g for g, out in zip(gs[:3], outs)]
    return lstm_cells_bp(gates, r, h, c, y, cells, *incoming, *valid)  # type: ignore[no-any-return]
