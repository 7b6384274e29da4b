"""`Trainer`: one optimizer step at a time."""

from __future__ import annotations

import gc
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.autodiff import differentiable_copy
from graphport.errors import Diverged, InvalidInput, naming_file
from graphport.ir import Array, Graph, GraphBuilder, Port, Tensor, values
from graphport.ir.graph import require_graph
from graphport.runtime.kernels import memory
from graphport.runtime.kernels import threads as kernel_threads
from graphport.runtime.session import Session
from graphport.training import optimizers
from graphport.training.objective import Objective, drop_unused_inputs, held_dtype
from graphport.training.optimizers import Optimizer

State = dict[str, list[Array]]  # each weight, then its moments

_ADVICE = "Try a lower learning rate. The last weights that gave a finite loss are kept"
_WORTH_COLLECTING = 1 << 23  # bytes


class Trainer:
    """Fine-tunes a copy of a model's weights.

    `loss` is "mse", "cross_entropy", "binary_cross_entropy" or the name of an output. `optimizer` is "sgd", "adam" or
    "adamw"; `settings` are its `momentum`, `weight_decay`, `betas` and `eps`, which default to PyTorch's. `trainable`
    holds names or globs, and defaults to the model's parameters. `output` says which of several the loss is for, and
    `class_axis` where its classes lie. `lr` may be changed between steps.
    """

    def __init__(
        self,
        graph: Graph,
        loss: str = "mse",
        optimizer: str = "adamw",
        lr: float = 1e-3,
        threads: int | None = None,
        *,
        trainable: str | Iterable[str] | None = None,
        output: str | None = None,
        class_axis: int | None = None,
        **settings: Any,
    ) -> None:
        require_graph(graph)
        self.loss = loss
        self.optimizer = Optimizer.named(optimizer, **settings)
        self.lr = optimizers.non_negative("lr", lr)
        self._model = _detached(graph)
        with naming_file(graph.source):
            self._objective = Objective(self._model, loss, output, class_axis, trainable)
            names = self._objective.gradients.values()
            if not set(names) <= self._model.model.graph.initializers.keys():
                self._model = differentiable_copy(self._model)  # which moves the weights of subgraphs to the main graph
        self._session = Session(self._objective.graph, threads)
        self.steps = 0  # since the optimizer started
        self._state = self._started({name: _taken(self._model, name) for name in names})
        self.origin = 0  # a checksum of the first weights
        for weight in self._weights().values():
            self.origin = zlib.crc32(np.ascontiguousarray(weight).data, self.origin)
        self._proven: dict[str, Array] = {}  # the weights before the last step, which gave a finite loss

    @property
    def trainable(self) -> list[str]:
        return list(self._state)

    @property
    def inputs(self) -> list[Port]:
        """Those of the model's inputs that the loss needs."""
        return self._objective.inputs

    @property
    def graph(self) -> Graph:
        """The model with the current weights. Later steps do not change it."""
        graph = self._model.copy()
        for name, (weight, *_) in self._state.items():
            value = graph.model.graph.initializers[name]
            array = np.asarray(weight, Tensor(value).dtype, order="C").view()
            array.flags.writeable = False  # a step writes its weights anew, so there is no need for a copy
            value.const_value = values.stored(array)
        return graph

    def step(self, feeds: Mapping[str, Any], target: Any = None) -> float:
        """Update the weights on one batch, and return its loss from before the update.

        Raises `Diverged` if the loss or a new weight is not finite, and then holds the last good weights.
        """
        coefficients = self.optimizer.coefficients(optimizers.non_negative("lr", self.lr), self.steps + 1)
        with kernel_threads.limit(self._session.threads):
            arrays = self._arrays(feeds, target)
            if not self.steps and sum(weight.nbytes for weight in self._weights().values()) > _WORTH_COLLECTING:
                gc.collect()  # graphs are cycles, and those that are done with still hold the first weights
            loss, gradients = self._forward(arrays, self._weights())
            self._require_finite(loss, arrays)
            self._proven = {}  # making room for the new weights
            update = _updater(self._session.is_native(arrays))
            updated = State()
            for name, gradient in gradients:
                weight, *moments = self._state[name]
                updated[name], is_finite = update(weight, gradient, moments, coefficients)
                if not is_finite:
                    self._restart(self._weights())
                    raise Diverged(f"The update of {name!r} is not finite, though the loss is {loss:.6g}. {_ADVICE}")
        self._proven = self._weights()
        self._state |= updated
        self.steps += 1
        return loss

    def evaluate(self, feeds: Mapping[str, Any], target: Any = None) -> float:
        """The loss on a batch, with no update."""
        with kernel_threads.limit(self._session.threads):
            return self._forward(self._arrays(feeds, target), self._weights())[0]

    def confirm(self, feeds: Mapping[str, Any], target: Any = None) -> None:
        """Try the current weights on a batch, as the next step would, and raise `Diverged` likewise."""
        with kernel_threads.limit(self._session.threads):
            self._require_finite(self.evaluate(feeds, target), self._arrays(feeds, target))

    def step_graph(self) -> Graph:
        """The whole step as a graph of standard ops, which starts from the current state.

        Its inputs are the model's, `target`, and the state, which has defaults. Its outputs are `loss` and, for each
        part `NAME` of the state that changes, `next/NAME`, to be fed back.
        """
        return self._objective.with_update(self.optimizer, self._state, self.lr, self.steps)

    def state(self) -> Mapping[str, list[Array]]:
        """Each weight and then its moments, until the next step."""
        return self._state

    def restore(self, state: Mapping[str, list[Array]], steps: int) -> None:
        """Go on from a copy of a `state`."""
        for name in dict.fromkeys([*self._state, *state]):
            ours, theirs = ([f"{x.dtype}{list(x.shape)}" for x in each.get(name, [])] for each in (self._state, state))
            if ours != theirs:
                raise InvalidInput(
                    f"The state of {name!r} is {', '.join(theirs) or 'missing'}, not {', '.join(ours) or 'missing'}"
                )
        self._state = {name: [np.array(array) for array in state[name]] for name in self._state}
        self.steps = steps
        self._proven = {}

    def _arrays(self, feeds: Mapping[str, Any], target: Any) -> dict[str, Any]:
        arrays = self._objective.conform(feeds, target)
        if fed := arrays.keys() & self._state.keys():
            raise InvalidInput(f"{min(fed)!r} is being trained, so it cannot be fed")
        return arrays

    def _forward(
        self, arrays: Mapping[str, Any], weights: Mapping[str, Array]
    ) -> tuple[float, Iterator[tuple[str, Array]]]:
        """The loss, and the gradients by their weights' names. Each is computed only when it is asked for."""
        objective = self._objective
        early = dict[str, Any]()
        target = None if objective.loss.target is None else arrays[str(objective.loss.target.name)]
        results = self._session.stream({**arrays, **weights})
        try:
            while not {objective.loss_name, objective.shape_name} <= early.keys():
                early.update([next(results)])
        except InvalidInput:  # if the target is at fault, say so rather than name a node of the loss
            objective.loss.check(target, self._prediction_shape(arrays))
            raise
        objective.loss.check(target, early.pop(objective.shape_name).tolist())
        loss = float(early.pop(objective.loss_name))
        return loss, ((objective.gradients[name], g) for part in (early.items(), results) for name, g in part)

    def _prediction_shape(self, arrays: Mapping[str, Any]) -> list[int]:
        graph = self._objective.graph.copy()
        name = self._objective.shape_name
        GraphBuilder(graph).build({name: Tensor(graph.model.graph.outputs[1])})
        unused = drop_unused_inputs(graph)  # the target is among them
        feeds = {key: array for key, array in {**arrays, **self._weights()}.items() if key not in unused}
        return Session(graph, self._session.threads).run(feeds)[name].tolist()

    def _require_finite(self, loss: float, batch: Mapping[str, Any]) -> None:
        if math.isfinite(loss):
            return
        floats = {key: x for key, x in batch.items() if isinstance(x, np.ndarray) and values.is_float(x.dtype)}
        suspect = next((key for key, x in floats.items() if not np.isfinite(x).all()), None)
        # An infinity may be a mask, so the batch is at fault only if the weights from before fail on it too.
        if suspect is not None and not (self._proven and math.isfinite(self._forward(batch, self._proven)[0])):
            raise Diverged(
                f"The loss is {loss}, and {suspect!r} holds values that are not finite. The weights are unchanged"
            )
        if not self._proven:
            raise Diverged(f"The loss is {loss} before any update. The weights are unchanged")
        self._restart(self._proven)
        raise Diverged(f"The loss is {loss}. {_ADVICE}")

    def _weights(self) -> dict[str, Array]:
        return {name: arrays[0] for name, arrays in self._state.items()}

    def _restart(self, weights: Mapping[str, Array]) -> None:
        """The moments are updated in place, so those that went with these weights are gone."""
        self._state = self._started(weights)
        self.steps = 0
        self._proven = {}

    def _started(self, weights: Mapping[str, Array]) -> State:
        return {name: [w, *(np.zeros(w.shape, w.dtype) for _ in self.optimizer.moments)] for name, w in weights.items()}


def _updater(is_native: bool) -> Callable[..., tuple[list[Array], bool]]:
    if not is_native:
        return optimizers.update
    from graphport.runtime.kernels.updates import update

    return update


def _detached(graph: Graph) -> Graph:
    """A copy with tensors of its own. Those of a loaded file would keep all of the file in memory."""
    copy = graph.copy()
    for value in (v for body in values.graphs_in(copy.model.graph) for v in values.values_in(body)):
        if isinstance(value.const_value, ir.serde.TensorProtoTensor):
            value.const_value = _pooled(value.const_value)
    for node in copy.nodes():
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.serde.TensorProtoTensor):
                node.attributes[name] = ir.AttrTensor(name, _pooled(attribute.value))
    return copy


def _pooled(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A copy in the kernels' pool, so that later weights can take over a first weight's memory."""
    array = values.contents(tensor)
    if array.dtype.kind != "f":
        return values.stored(array)
    copy = memory.empty(array.shape, array.dtype)
    np.copyto(copy, array)
    return values.stored(copy)


def _taken(graph: Graph, name: str) -> Array:
    """Take a weight's contents out of a graph."""
    value = graph.model.graph.initializers[name]
    assert value.const_value is not None
    array = values.contents(value.const_value)
    value.const_value = None
    return array.astype(held_dtype(array.dtype), copy=False)
