"""Dimension numbers, as StableHLO's bindings and XLA's messages both give them, in the terms of `maths.hlo`."""

from graphport.maths.hlo.movement import Slices
from graphport.maths.hlo.products import Contraction, ConvolutionAxes
from graphport.schemas.tensorflow.messages import Message


def convolution_axes(numbers: Message) -> ConvolutionAxes:
    filters = [numbers.kernel_output_feature_dimension, numbers.kernel_input_feature_dimension]
    return ConvolutionAxes(
        [numbers.input_batch_dimension, numbers.input_feature_dimension, *numbers.input_spatial_dimensions],
        [*filters, *numbers.kernel_spatial_dimensions],
        [numbers.output_batch_dimension, numbers.output_feature_dimension, *numbers.output_spatial_dimensions],
    )


def contraction(numbers: Message) -> Contraction:
    return Contraction(
        list(numbers.lhs_contracting_dimensions),
        list(numbers.rhs_contracting_dimensions),
        list(numbers.lhs_batching_dimensions),
        list(numbers.rhs_batching_dimensions),
    )


def gathered_slices(numbers: Message) -> Slices:
    return Slices(
        list(numbers.offset_dims),
        list(numbers.collapsed_slice_dims),
        list(numbers.start_index_map),
        numbers.index_vector_dim,
        list(numbers.operand_batching_dims),
        list(numbers.start_indices_batching_dims),
    )


def scattered_slices(numbers: Message) -> Slices:
    return Slices(
        list(numbers.update_window_dims),
        list(numbers.inserted_window_dims),
        list(numbers.scattered_dims_to_operand_dims),
        numbers.index_vector_dim,
        list(numbers.input_batching_dims),
        list(numbers.scatter_indices_batching_dims),
    )
