"""Turns a model into the graph of its loss and that loss's gradients, with the weights as inputs."""

from __future__ import annotations

import fnmatch
import glob
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from graphport.autodiff import backward, differentiable_copy, parameters
from graphport.autodiff.weights import influential
from graphport.errors import InvalidInput
from graphport.ir import Array, Graph, GraphBuilder, Tensor, constant, op, values
from graphport.ir.names import listed, resolve
from graphport.maths.updaters import UPDATERS
from graphport.passes.lower import lower
from graphport.passes.pipelines import for_training, optimize
from graphport.runtime.feeds import Feeds
from graphport.training.losses import LOSSES, Loss
from graphport.training.optimizers import Optimizer


class Objective:
    """`graph` gives the loss, the prediction's shape, and then a gradient for each of the chosen weights."""

    def __init__(
        self, model: Graph, loss: str, output: str | None, class_axis: int | None, trainable: Iterable[str] | None
    ) -> None:
        self.graph = graph = differentiable_copy(model)
        with GraphBuilder(graph) as builder:
            kind, y = _loss_and_output(graph, loss, output)
            self.loss = kind(y, class_axis)
            names = builder.value_names.new("loss"), builder.value_names.new("shape")
            builder.build(dict(zip(names, (self.loss.build(builder), self.loss.prediction.dims()))))
        self.loss_name, self.shape_name = names
        self._unused = drop_unused_inputs(graph)  # such as the labels of a loss that the model has, and we do not use
        self.inputs = [port for port in model.inputs if port.name not in self._unused]
        self._feeds = Feeds(model, optional=self._unused)
        optimize(graph)
        chosen = _choose(graph, trainable)
        for_training(graph)
        main = graph.model.graph
        with GraphBuilder(graph) as builder:
            builder.seek(main[0])
            inputs = [_as_input(builder, name) for name in chosen]
            builder.seek(None)
            outputs = {str(value.name): Tensor(value) for value in main.outputs}
            self.gradients = {builder.value_names.new(f"{name}_grad"): name for name in chosen}
            builder.build(outputs | dict(zip(self.gradients, backward({outputs[self.loss_name]: None}, inputs))))

    def conform(self, feeds: Mapping[str, Any], target: Any) -> dict[str, Any]:
        """A batch as the graph takes it. If the model computes its own loss, the target is the input that is left."""
        if self.loss.target is None and target is not None and isinstance(feeds, Mapping):
            left = [port.name for port in self.inputs if not {port.name, port.name.removesuffix(":0")} & feeds.keys()]
            feeds, target = ({**feeds, left[0]: target}, None) if len(left) == 1 else (feeds, target)
        arrays = {name: array for name, array in self._feeds.conform(feeds).items() if name not in self._unused}
        if (conformed := self.loss.conform(target)) is not None and self.loss.target is not None:
            arrays[str(self.loss.target.name)] = conformed
        return arrays

    def with_update(self, optimizer: Optimizer, state: Mapping[str, Sequence[Array]], lr: float, steps: int) -> Graph:
        """The whole step in standard ops. `state` has each weight and then its moments, which become defaults."""
        graph = self.graph.copy()
        main = graph.model.graph
        known = {str(value.name): Tensor(value) for value in (*main.inputs, *main.outputs)}
        with GraphBuilder(graph) as builder:

            def held(name: str, array: Array) -> Tensor:
                is_new = name not in state
                tensor = (
                    builder.input(builder.value_names.new(name), array.dtype, array.shape) if is_new else known[name]
                )
                tensor.value.const_value = values.stored(np.array(array, order="C"))
                main.register_initializer(tensor.value)
                return tensor

            rate = held("optimizer/lr", np.array(lr))
            count = held("optimizer/steps", np.array(steps, np.int64))
            outputs = {
                self.loss_name if "loss" in known else "loss": known[self.loss_name],
                f"next/{count.name}": count + 1,
            }
            exact = optimizer.coefficients(rate, (count + 1).astype(np.float64))
            coefficients = {
                dtype: [c.astype(dtype) if isinstance(c, Tensor) else constant(c, dtype) for c in exact]
                for dtype in dict.fromkeys(weight.dtype for weight, *_ in state.values())
            }
            for gradient, name in self.gradients.items():
                names = [name, *(f"optimizer/{moment}/{name}" for moment in optimizer.moments)]
                w, *moments = old = list(map(held, names, state[name]))
                new = UPDATERS[len(moments)](w, known[gradient], moments, coefficients[w.dtype], op.Sqrt)
                outputs |= {f"next/{before.name}": after for before, after in zip(old, new)}
            builder.build(outputs)
        lower(graph)
        return graph


def _loss_and_output(graph: Graph, loss: str, output: str | None) -> tuple[type[Loss], Tensor]:
    floats = {str(v.name): v for v in graph.model.graph.outputs if v.dtype and v.dtype.is_floating_point()}
    if not isinstance(loss, str) or not (loss in LOSSES or loss in floats or f"{loss}:0" in floats):
        choices = ", ".join([*LOSSES, *map(repr, floats)])
        raise InvalidInput(f"{loss!r} is neither a loss nor a float output of the model; choose one of {choices}")
    output = output if loss in LOSSES else loss
    if output is None and len(floats) != 1:
        found = f"{len(floats)} float outputs: {', '.join(map(repr, floats))}" if floats else "no float output"
        raise InvalidInput(f"Say which output the loss is for with `output` (--of); the model has {found}")
    name = next(iter(floats)) if output is None else resolve(output, floats, "float output")
    return LOSSES.get(loss, Loss), Tensor(floats[name])


def _choose(graph: Graph, patterns: Iterable[str] | None) -> list[str]:
    """A pattern picks among the parameters; one that matches none of them may pick statistics and constants too."""
    usual = parameters(graph)
    possible = influential(graph)
    if patterns is None:
        if not usual:
            others = f"; `trainable` can name {', '.join(map(repr, possible[:5]))}" if possible else ""
            raise InvalidInput(f"There is nothing to train: the loss depends on no parameters{others}")
        return usual
    chosen = set[str]()
    for pattern in listed(patterns):
        spellings = glob.escape(str(pattern)), str(pattern), f"{pattern}:0"
        matches = (_matching(names, spelling) for spelling in spellings for names in (usual, possible))
        if (found := next(filter(None, matches), None)) is None:
            shown = ", ".join(map(repr, (usual or possible)[:8])) + ", ..." * (len(usual or possible) > 8)
            raise InvalidInput(f"No weight that the loss depends on matches {pattern!r}; they are {shown or 'none'}")
        chosen.update(found)
    if not chosen:
        raise InvalidInput("There is nothing to train: `trainable` is empty")
    return [name for name in possible if name in chosen]


def _matching(names: Iterable[str], pattern: str) -> list[str]:
    return [name for name in names if fnmatch.fnmatchcase(name, pattern)]


def drop_unused_inputs(graph: Graph) -> set[str]:
    main = graph.model.graph
    unused = [value for value in main.inputs if not values.is_used(value)]
    for value in unused:
        main.inputs.remove(value)
    return {str(value.name) for value in unused}


def held_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Weights in half precision are trained as float32, since small updates would vanish in them."""
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def _as_input(builder: GraphBuilder, name: str) -> Tensor:
    main = builder.model.graph
    old = main.initializers.pop(name)
    if old.is_graph_input():
        main.inputs.remove(old)
    builder.value_names.taken.discard(name)  # or the builder would search the graph for its holder
    new = builder.input(name, held_dtype(Tensor(old).dtype), values.shape_of(old))
    old.replace_all_uses_with(new.astype(Tensor(old).dtype).value)
    return new
