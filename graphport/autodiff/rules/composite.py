"""Ops that are differentiated through their spelling in simpler ops."""

from graphport.autodiff.registry import definition
from graphport.schemas import recurrent, sampling

definition("RNN")(recurrent.rnn)
definition("GRU")(recurrent.gru)
definition("LSTM")(recurrent.lstm)

definition("GridSample")(sampling.grid_sample)
definition("AffineGrid")(sampling.affine_grid)
definition("DeformConv")(sampling.deform_conv)
definition("RoiAlign")(sampling.roi_align)
definition("MaxRoiPool")(sampling.max_roi_pool)
