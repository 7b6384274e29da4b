"""Keras's masks, which travel unseen with tensors, as explicit nodes and arguments.

Which layers make, read and pass on a mask depends on the version. Keras 3.4 to 3.15 write most masks into the file
themselves, but still carry them this way too, and use those where a call names none.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from graphport.errors import Unsupported
from graphport.importer.keras.config import Layer
from graphport.importer.keras.nodes import LayerNode, Use
from graphport.importer.keras.values import Nest, Version, leaves
from graphport.ir.rules import op_set

RECURRENT = op_set("RNN SimpleRNN GRU LSTM ConvLSTM1D ConvLSTM2D ConvLSTM3D Bidirectional")
_MERGING = op_set("Add Subtract Multiply Average Maximum Minimum Concatenate")
_MULTI_HEAD = op_set("MultiHeadAttention GroupedQueryAttention")
_SINGLE_HEAD = op_set("Attention AdditiveAttention")
_PASSING = op_set("""
    Dense TernaryDense Activation ReLU LeakyReLU PReLU ELU ThresholdedReLU Softmax ActivityRegularization
    Dropout SpatialDropout1D SpatialDropout2D SpatialDropout3D AlphaDropout GaussianDropout GaussianNoise
    BatchNormalization BatchNormalizationV1 BatchNormalizationV2 SyncBatchNormalization
    LayerNormalization GroupNormalization UnitNormalization
""")
_PASSING_IN_KERAS_3 = op_set("Identity Rescaling Normalization")


class Masks:
    """Follows the calls of a model in the order in which Keras makes them."""

    def __init__(self, version: Version, add: Callable[[LayerNode], LayerNode]) -> None:
        self._version = version
        self._add = add
        self._masks: dict[Use, Use | None] = {}

    def of(self, tensor: object) -> Use | None:
        return self._masks.get(tensor) if isinstance(tensor, Use) else None

    def attach(self, tensor: Use, mask: Use | None) -> None:
        self._masks[tensor] = mask

    def arguments(self, layer: Layer, args: list[Nest], kwargs: Mapping[str, Nest]) -> dict[str, Nest]:
        """A call's keywords, with the masks that Keras would add to them."""
        given = {key: value for key, value in kwargs.items() if not key.endswith("mask") or _is_set(value)}
        tensors = leaves(Use, args[:1])
        mask: Use | list[Use | None] | None
        if layer.kind in _MULTI_HEAD:
            return self._attention_arguments(layer, args, given)
        if layer.kind in RECURRENT:
            # Keras 3 finds the mask only if the call has no other tensor, such as an initial state.
            is_found = self._version < (3, 0) or len(leaves(Use, [args, given])) == len(tensors)
            mask = self.of(tensors[0]) if tensors and is_found else None
        elif layer.kind in _SINGLE_HEAD or self._merges_by_mask(layer):
            mask = [self.of(tensor) for tensor in tensors]
        elif layer.kind == "GlobalAveragePooling1D" or (layer.kind == "Softmax" and self._version >= (2, 5)):
            mask = self.of(tensors[0]) if tensors else None
        else:
            return given
        return {"mask": mask} | given if _is_set(mask) else given

    def follow(self, node: LayerNode) -> None:
        """Give a call's results their masks."""
        layer = node.layer
        mask = self._result_mask(node)
        unmerged = layer.kind == "Bidirectional" and layer.config.get("merge_mode", "concat") is None
        for result in node.results[: 2 if unmerged else 1]:
            self.attach(result, mask)

    def follow_custom(self, node: LayerNode, passes_masks: bool | None) -> None:
        """Whether a custom layer passes a mask on is in its code. That matters only if a later layer reads it."""
        mask = next(filter(None, map(self.of, leaves(Use, node.args[:1]))), None)
        if mask is None or passes_masks is False:
            return
        if passes_masks is None:
            unknown = self._add(LayerNode(f"{node.name}/mask", Layer("mask.Custom", "", {}), [mask]))
            unknown.error = Unsupported(
                "a mask reaches this custom layer, and a later layer would use it if this one passes it on. "
                "Say so on its function in custom_layers: function.supports_masking = True, or False"
            )
            (mask,) = unknown.results
        for result in node.results:
            self.attach(result, mask)

    def _result_mask(self, node: LayerNode) -> Use | None:
        layer = node.layer
        tensors = leaves(Use, node.args[:1])
        if layer.kind == "Masking":
            return self._compute(node, "mask.Masking", [*node.args, layer.config.get("mask_value", 0)])
        if layer.kind in ("Embedding", "ReversibleEmbedding"):
            makes_mask = layer.config.get("mask_zero") and not node.kwargs.get("reverse")
            return self._compute(node, "mask.Embedding", node.args[:1]) if makes_mask else None
        if len(tensors) > 1 and (3, 0) <= self._version < (3, 4):  # those see no masks inside a list
            return None
        if layer.kind in _MERGING:
            return self._merged(node, tensors)
        if layer.kind in _MULTI_HEAD:
            return self._attention_result(node)
        if not tensors or not self._passes_on(layer):
            return None
        passes_given = layer.kind in RECURRENT and not (3, 0) <= self._version < (3, 11)
        given = leaves(Use, node.kwargs.get("mask")) if passes_given else []
        return given[0] if given else self.of(tensors[0])

    def _passes_on(self, layer: Layer) -> bool:
        if layer.kind in RECURRENT:
            recurrent = layer.parts.get("forward_layer", layer)
            return bool(recurrent.config.get("return_sequences")) and self.crosses_time_steps
        if layer.kind in _PASSING_IN_KERAS_3:
            return self._version >= (3, 0)
        return layer.kind in _PASSING or layer.kind in _SINGLE_HEAD

    @property
    def crosses_time_steps(self) -> bool:
        """Whether recurrent layers and TimeDistributed pass masks on."""
        return self._version < (3, 16)

    def _compute(self, node: LayerNode, kind: str, args: list[Nest]) -> Use:
        return self._add(LayerNode(f"{node.name}/mask", Layer(kind, "", {}), args)).results[0]

    # Merging

    def _merges_by_mask(self, layer: Layer) -> bool:
        return layer.kind in ("Multiply", "Maximum", "Minimum") and self._version >= (3, 4)

    def _merged(self, node: LayerNode, tensors: list[Use]) -> Use | None:
        masks = [self.of(tensor) for tensor in tensors]
        if not any(masks):
            return None
        any_will_do = self._version >= (3, 4)
        if node.layer.kind == "Concatenate":
            axis = node.layer.config.get("axis", -1)
            return self._compute(node, "mask.Concatenate", [tensors, masks, axis, any_will_do])
        if any_will_do and not all(masks):
            return None
        return self._compute(node, "mask.Merge", [list(filter(None, masks)), any_will_do])

    # Attention

    def _attention_arguments(self, layer: Layer, args: list[Nest], kwargs: dict[str, Nest]) -> dict[str, Nest]:
        if self._version < (2, 10):
            return kwargs
        operands = _attention_operands(args, kwargs)
        masks = {f"{role}_mask": self.of(tensor) for role, tensor in operands.items()}
        kwargs = masks | kwargs
        if self._takes_masks_off(layer):
            kwargs["query_mask"] = masks.get("query_mask")
        return kwargs

    def _attention_result(self, node: LayerNode) -> Use | None:
        operands = _attention_operands(node.args, node.kwargs)
        mask = self.of(operands.get("query")) if self._version >= (2, 10) else None
        if self._takes_masks_off(node.layer):
            for tensor in leaves(Use, operands):
                self.attach(tensor, None)
        return mask

    def _takes_masks_off(self, layer: Layer) -> bool:
        """Whether the layer strips its inputs of their masks, so that later users of these tensors see none."""
        return layer.kind == "MultiHeadAttention" and self._version >= (3, 8)


def _attention_operands(args: list[Nest], kwargs: Mapping[str, Nest]) -> dict[str, Nest]:
    roles = ("query", "value", "key")
    return dict(zip(roles, args)) | {role: kwargs[role] for role in roles if role in kwargs}


def _is_set(mask: object) -> bool:
    if isinstance(mask, list):
        return any(each is not None for each in mask)
    return mask is not None
