"""A whole training step as one graph of standard ops."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from graphport.ir import Array, Graph, GraphBuilder, Tensor, op, values
from graphport.ir.tensor import as_dtype
from graphport.passes.lower import lower
from graphport.training import modes
from graphport.training.losses import CLASS_WEIGHT, TARGET
from graphport.training.objective import GRADIENT, LOSS, NEXT, Objective, differentiated, drop_unused_inputs
from graphport.training.optimizers import Optimizer
from graphport.training.state import Parameter, State, Table
from graphport.training.updates import CLIP_EPSILON


def step_graph(
    objective: Objective, state: State, optimizer: Optimizer, lr: float, clip_norm: float | None, class_weight: Array
) -> Graph:
    """Each part of the state is an input with a default, and each that changes has the output `next/NAME`."""
    graph = differentiated(objective.training, objective.trained)
    modes.use_standard_randomness(graph)
    main = graph.model.graph
    known = {str(value.name): Tensor(value) for value in (*main.inputs, *main.outputs)}
    with GraphBuilder(graph) as builder:

        def held(name: str, array: Array) -> Tensor:
            if name in known and known[name].value.is_graph_input():
                tensor = known[name]
            else:
                tensor = builder.input(name, array.dtype, array.shape)
            tensor.value.const_value = values.stored(np.array(array, order="C"))
            main.register_initializer(tensor.value)
            return tensor

        rate = held("optimizer/lr", np.array(lr))
        steps = held("optimizer/steps", np.array(state.steps, np.int64))
        following = {steps: steps + 1}
        gradients = {name: known[GRADIENT + name] for name in state.parameters}
        scale = 1.0 if clip_norm is None else _clipping(gradients.values(), clip_norm)
        exact = [scale, *optimizer.coefficients(rate, following[steps].astype(np.float64))]
        coefficients = functools.cache(lambda dtype: [as_dtype(number, dtype) for number in exact])
        for name, parameter in state.parameters.items():
            dense = _dense(parameter)
            names = [f"optimizer/{moment}/{name}" for moment in optimizer.updater.moments]
            weight = held(name, dense.weight)
            moments = list(map(held, names, dense.moments))
            results = optimizer.updater(weight, gradients[name], moments, coefficients(weight.dtype), op.Sqrt)
            following.update(zip([weight, *moments], results))
        for name, array in state.statistics.items():
            following[held(name, array)] = known[NEXT + name].astype(array.dtype)
        if CLASS_WEIGHT in known:
            main.inputs.remove(held(CLASS_WEIGHT, class_weight).value)
            values.set_trainable(known[CLASS_WEIGHT].value, False)
        if TARGET in known:
            known[TARGET].value.name = builder.value_names.new("target")
        loss = LOSS if "loss" in known else "loss"
        builder.build({loss: known[LOSS]} | {f"next/{before.name}": after for before, after in following.items()})
    drop_unused_inputs(graph)
    lower(graph)
    return graph


def _clipping(gradients: Iterable[Tensor], clip_norm: float) -> Tensor:
    squares = [(gradient * gradient).sum().astype(np.float64) for gradient in gradients]
    norm = op.Sqrt(functools.reduce(operator.add, squares))
    return op.Min(clip_norm / (norm + CLIP_EPSILON), 1)


def _dense(parameter: Parameter) -> Parameter:
    if not isinstance(parameter, Table):
        return parameter
    moments = [replace(parameter, weight=moment, decay=0.0).whole() for moment in parameter.moments]
    return Parameter(parameter.whole(), tuple(moments))
