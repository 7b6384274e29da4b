"""New heads for a loaded model: `new_head` adds a classifier, and `extend` whatever its caller builds."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphport.autodiff import differentiable_copy
from graphport.datasets.labels import set_labels
from graphport.errors import InvalidInput, naming_file
from graphport.ir import Graph, GraphBuilder, Port, Tensor, dims, op, values
from graphport.ir.graph import require_graph
from graphport.ir.names import resolve
from graphport.ir.rewrite import inputs_of
from graphport.ir.rules import op_set
from graphport.passes.dequantize import quantized_advice
from graphport.passes.patterns import scalar
from graphport.training.checks import whole
from graphport.training.fresh import fresh_weight, random_stream
from graphport.training.losses import feature_axis

# What may lie between a classifier's last product and its output, besides a bias.
_AFTER_PRODUCT = op_set(
    "Cast Flatten GlobalAveragePool Identity LogSoftmax Reshape Sigmoid Softmax Squeeze Transpose Unsqueeze check "
    "Clip DequantizeLinear QuantizeLinear"  # a quantized model rounds its scores, and a dequantized one clips them
)
_REARRANGING = op_set("Cast DequantizeLinear Identity Reshape Squeeze Transpose Unsqueeze")


def extend(graph: Graph) -> GraphBuilder:
    """A builder that goes on with a copy of the model. Its `tensor(name)` gives any of the model's tensors."""
    require_graph(graph)
    with naming_file(graph.source):
        return GraphBuilder(differentiable_copy(graph))


def new_head(graph: Graph, size: int, *, output: str | None = None, seed: int = 0) -> Graph:
    """A copy of the model whose one output, `logits`, comes from a fresh dense layer with `size` results.

    The layer takes the place of a classifier's last product. On an encoder it follows the mean over the positions that
    the attention mask keeps, or over an image. `output` says which output to build on; by default, the first of floats.
    """
    whole("The size of a new head", size, 1)
    with naming_file(graph.source):
        with extend(graph) as builder:
            base = _base(builder.graph, output)
            batch = (builder.graph.public_shape(base.value) or ())[:1]
            features = _features(base, builder)
            width = features.shape[-1]
            if not isinstance(width, int):
                raise InvalidInput(f"A new head needs a fixed number of features, not {dims.show(features.shape)}")
            trunk = builder.build({"head/features": features})
        with GraphBuilder(trunk) as builder:  # for which the old head's names are free again
            rng = random_stream(whole("seed", seed, 0))
            features = builder.tensor("head/features")
            weight = _parameter(builder, "head/weight", rng.uniform(-1, 1, (width, size)) / width**0.5, features)
            bias = _parameter(builder, "head/bias", rng.uniform(-1, 1, size) / width**0.5, features)
            headed = builder.build({"logits": features @ weight + bias})
    headed.declared = {"logits": ir.Shape([*batch, size])} if features.rank == 2 else {}
    set_labels(headed, None)
    return headed


def padding_mask(ports: list[Port]) -> Port | None:
    """The input that tells a sequence's tokens from its padding, such as `attention_mask`."""
    masks = [port for port in ports if "mask" in port.name.lower() and len(port.shape or ()) == 2]
    return masks[0] if masks else None


def _base(graph: Graph, name: str | None) -> Tensor:
    outputs = graph.model.graph.outputs
    floats = {str(value.name): value for value in outputs if value.dtype and value.dtype.is_floating_point()}
    if name is not None:
        return Tensor(floats[resolve(name, floats, "float output")])
    if not floats:
        advice = quantized_advice(graph) or "; --outputs can end the model at an inner one"
        raise InvalidInput(f"A new head needs a float output to build on{advice}")
    return Tensor(floats.get("logits") or next(iter(floats.values())))


def _features(output: Tensor, builder: GraphBuilder) -> Tensor:
    """What the new head reads, with the features along its last axis."""
    product = _last_product(output)
    if product is None:
        return _pooled(output.moveaxis(feature_axis(output), -1), builder)
    x = inputs_of(product)[0]
    if product.op_type == "Conv":
        x = x.moveaxis(1, -1)
    if product.attributes.get_int("transA"):
        x = x.transpose()
    if x.rank == 2 and output.rank > 2:  # a layer on each position, which the exporter applied to all rows at once
        return x.reshape(output.dims(0, -1), x.dim(1))
    return _pooled(x, builder) if output.rank == 2 else x


def _last_product(output: Tensor) -> ir.Node | None:
    node = output.value.producer()
    gives_classes = False  # a softmax shows that it does; a mean or a wide convolution may give features too
    while node is not None:
        gives_classes |= node.op_type in ("LogSoftmax", "Softmax")
        operands = [value for value in node.inputs if value is not None]
        computed = [value for value in operands if not _is_stored(value)]
        if node.op_type in ("Gemm", "MatMul"):
            return node if computed == operands[:1] else None
        if node.op_type == "Conv":
            is_pointwise = set(Tensor(operands[1]).shape[2:]) == {1}
            is_classifier = output.rank == 2 and (is_pointwise or gives_classes)
            return node if is_classifier else None
        pools_classes = gives_classes and node.op_type == "ReduceMean"
        if pools_classes or (node.op_type in _AFTER_PRODUCT and not _is_rectifier(node)):
            node = operands[0].producer()
        elif node.op_type == "Add" and len(computed) == 1:
            node = computed[0].producer()
        else:
            return None
    return None


def _is_rectifier(node: ir.Node) -> bool:
    """A ReLU that is written as a Clip follows a hidden layer, not a classifier."""
    return node.op_type == "Clip" and len(node.inputs) > 1 and scalar(inputs_of(node)[1]) == 0


def _is_stored(value: ir.Value) -> bool:
    node = value.producer()
    if node is not None and node.op_type in _REARRANGING and node.inputs[0] is not None:
        return _is_stored(node.inputs[0])
    return value.const_value is not None


def _pooled(x: Tensor, builder: GraphBuilder) -> Tensor:
    """The mean over all axes but the first and the last, without padding."""
    if x.rank < 2:
        raise InvalidInput(f"A new head needs a row of features for each sample, not {values.describe(x.value)}")
    mask = padding_mask(builder.graph.inputs)
    if x.rank != 3 or mask is None:
        return x.mean(range(1, x.rank - 1))
    kept = (~builder.tensor(mask.name).eq(0)).astype(x.dtype).unsqueeze(2)
    pooled = (x * kept).sum(1) / op.Max(kept.sum(1), 1)
    return pooled.assume([x.shape[0], x.shape[2]])


def _parameter(builder: GraphBuilder, name: str, numbers: np.ndarray, like: Tensor) -> Tensor:
    weight = fresh_weight(builder, name, numbers.astype(like.dtype))
    values.set_trainable(weight.value, True)
    return weight
