"""Layers that `schemas` spells in simpler standard ops."""

from graphport.exporter.tensorflow.registry import COMPOSITES
from graphport.maths import recurrent, sampling

COMPOSITES.update(
    AffineGrid=sampling.affine_grid,
    DeformConv=sampling.deform_conv,
    GridSample=sampling.grid_sample,
    GRU=recurrent.gru,
    LSTM=recurrent.lstm,
    MaxRoiPool=sampling.max_roi_pool,
    RNN=recurrent.rnn,
    RoiAlign=sampling.roi_align,
)
