"""Runs a model's calls through the rules, with the conventions that Keras's own `Layer.__call__` applies."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from graphport.errors import InvalidInput, InvalidModel, Unsupported
from graphport.importer.dataflow import DataflowDriver, input_with_default
from graphport.importer.driver import Value, expect
from graphport.importer.keras.activations import activation_named
from graphport.importer.keras.config import FUNCTION_LAYERS, Layer
from graphport.importer.keras.custom import CustomFunction, CustomLayers, Weights
from graphport.importer.keras.files import ModelFile
from graphport.importer.keras.nodes import LayerNode, Use
from graphport.importer.keras.policies import Policy
from graphport.importer.keras.registry import RULES, Activation
from graphport.importer.keras.values import Config, Nest, flatten, leaves, map_leaves
from graphport.importer.program import Node
from graphport.ir import GraphBuilder, Tensor
from graphport.ir.rules import Rule

log = logging.getLogger("graphport")

_ACTIVATION_KEYS = ("activation", "recurrent_activation")


class KerasDriver(DataflowDriver):
    format = "keras"
    advice = (
        "A Lambda or a class of your own is Python code, which graphport never runs from a file. Give each as a "
        'function over Tensors, by its class or its name: gp.load(path, custom_layers={"Name": function}).'
    )
    rules = RULES

    def __init__(self, saved: ModelFile, custom: CustomLayers) -> None:
        super().__init__()
        self.saved = saved
        self.custom = custom
        self._states: dict[Layer, _State] = {}

    def state_of(self, layer: Layer, name: str) -> _State:
        return self._states.setdefault(layer, _State(self.builder, name))

    def further_outputs(self) -> dict[str, Tensor]:
        outputs = {f"{name}_out": value for state in self._states.values() for name, value in state.values.items()}
        if outputs:
            log.warning(
                "The model is stateful. To go on from one run to the next, feed each NAME_out to NAME_in: %s",
                ", ".join(outputs),
            )
        return outputs

    def fresh(self) -> KerasDriver:
        return KerasDriver(self.saved, self.custom)

    def rule_for(self, node: Node) -> Rule:
        assert isinstance(node, LayerNode)
        # Ahead of the inputs, so that one report also names what lies behind a layer that has failed.
        BoundLayer(self, node.layer, node.name, node.training).check(node.kwargs)
        return _CALL


@dataclass
class _State:
    """A graph is a pure function, so each state is an input NAME_in, zeros by default, and an output NAME_out."""

    builder: GraphBuilder
    owner: str
    values: dict[str, Tensor] = field(default_factory=dict)

    def read(self, name: str, zeros: Tensor) -> Tensor:
        name = f"{self.owner}/{name}"
        if name in self.values:  # from an earlier call of the same layer
            return self.values[name]
        sizes = [size for size in zeros.shape if isinstance(size, int)]
        if len(sizes) < zeros.rank:
            raise Unsupported("it is stateful, so its batch size must be known; --shape gives the inputs' shapes")
        return input_with_default(self.builder, f"{name}_in", np.zeros(sizes, zeros.dtype))

    def write(self, name: str, value: Tensor) -> None:
        self.values[f"{self.owner}/{name}"] = value


def _call(*inputs: Value, node: LayerNode, driver: KerasDriver) -> list[Value]:
    tensors = dict(zip(node.inputs, inputs))
    args = map_leaves(lambda use: tensors[use.name], Use, node.args)
    kwargs = map_leaves(lambda use: tensors[use.name], Use, node.kwargs)
    layer = BoundLayer(driver, node.layer, node.name, node.training, len(node.outputs))
    return flatten(_listed(layer(*args, **kwargs)))


_CALL = Rule(_call)


@dataclass(frozen=True)
class BoundLayer:
    """A layer as a function of tensors."""

    driver: KerasDriver
    layer: Layer
    name: str  # of this call
    training: bool | None
    output_count: int = 1  # as far as they are in use

    def check(self, kwargs: Mapping[str, Nest]) -> None:
        """Refuse what can be told without the call's tensors."""
        layer = self.layer
        kind = layer.rule_name
        if self.driver.custom.find(layer) is None:
            if kind not in RULES:
                raise self.driver.unknown(kind if layer.is_function else layer.class_name, self.name)
            self._check_options(RULES[kind], self._options() | dict(kwargs))
            for part in leaves(BoundLayer, flatten(self._parts())):
                part.check({})
        if layer.error is not None:
            raise layer.error

    def _check_options(self, rule: Rule, options: Config) -> None:
        unread = {key: value for key, value in options.items() if key not in rule.signature.parameters}
        try:
            rule.refuse_unread(unread, dict.fromkeys(unread, False))
        except Unsupported as error:
            if self.layer.is_function:
                raise
            raise Unsupported(f"{error}. If this is a class of your own, give it in custom_layers") from None
        self._activations(options)

    def __call__(self, *args: Nest, **kwargs: Nest) -> Nest:
        policy = Policy.of(self.layer)
        operands = map_leaves(policy.cast, Tensor, list(args))
        kwargs = map_leaves(policy.cast, Tensor, kwargs)
        weights = {role: self.driver.tensor(stored) for role, stored in self.layer.weights.items()}
        function = self.driver.custom.find(self.layer)
        if function is not None:
            return self._call_custom(function, operands, kwargs, map_leaves(policy.cast, Tensor, weights))

        rule = RULES[self.layer.rule_name]
        parameters = rule.signature.parameters
        if "Normalization" not in self.layer.kind:  # those keep their weights in full precision
            weights = map_leaves(policy.cast, Tensor, weights)
        options = self._options() | kwargs
        offered = options | self._activations(options) | weights | self._parts() | self._context(policy)
        keywords = {key: value for key, value in offered.items() if key in parameters}
        return rule(*operands, **keywords)

    def _options(self) -> Config:
        """The configuration, less what has been read already. An op's dtype is an argument like any other."""
        if self.layer.kind in FUNCTION_LAYERS:
            return {}
        if self.layer.kind.startswith("ops."):
            return self.layer.config
        return {key: value for key, value in self.layer.config.items() if key != "dtype"}

    def _parts(self) -> dict[str, Nest]:
        single: dict[str, BoundLayer] = {}
        listed: dict[str, list[BoundLayer]] = {}
        for path, part in self.layer.parts.items():
            bound = BoundLayer(self.driver, part, f"{self.name}/{part.name}", self.training)
            container, _, key = path.rpartition("/")
            if container:
                listed.setdefault(container, []).append(bound)
            else:
                single[key] = bound
        return {**single, **listed}

    def _context(self, policy: Policy) -> dict[str, Nest]:
        saved = self.driver.saved
        return {
            "version": saved.version,
            "backend": saved.backend,
            "policy": policy,
            "training": self.training,
            "kind": self.layer.rule_name,
            "builder": self.driver.builder,
            "output_count": self.output_count,
            "state": self.driver.state_of(self.layer, self.name),
        }

    def _activations(self, options: Config) -> dict[str, Activation]:
        return {key: self._activation(options[key]) for key in _ACTIVATION_KEYS if key in options}

    def _activation(self, given: object) -> Activation:
        is_own = isinstance(given, dict) and given.get("module") in ("builtins", "__main__")
        name = given.get("config") if isinstance(given, dict) else given
        if name is not None and not isinstance(name, str):
            raise InvalidModel(f"{name!r:.60} is no activation")
        name = (name or "linear").rpartition(">")[2]
        function = self.driver.custom.named(name)
        if function is not None:
            return lambda x: expect(function.function(x, {}, Weights({})), Tensor)
        saved = self.driver.saved
        builtin = None if is_own else activation_named(name, saved.version, saved.backend)
        if builtin is None:
            raise self.driver.unknown(name, self.name)
        return builtin

    def _call_custom(
        self, custom: CustomFunction, args: list[Nest], kwargs: dict[str, Nest], weights: dict[str, Tensor]
    ) -> Nest:
        x = args[0] if len(args) == 1 else args
        keywords = {key: value for key, value in kwargs.items() if value is not None or custom.takes(key)}
        try:
            result = custom.function(x, self.layer.config, Weights(weights), **keywords)
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            raise InvalidInput(f"its function in custom_layers raised {error!r}") from error
        if not all(isinstance(each, Tensor) for each in flatten(_listed(result))):
            raise InvalidInput(f"its function in custom_layers must return Tensors, not {result!r:.60}")
        return result


def _listed(result: Nest) -> Nest:
    return list(result) if isinstance(result, tuple) else result
