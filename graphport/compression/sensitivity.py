"""How much an error in each inner tensor shows in the outputs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from graphport import progress
from graphport.compression.examples import Batch
from graphport.compression.trial import Trial
from graphport.ir import Graph, GraphBuilder, Tensor, cond, op, values
from graphport.runtime.session import Session

_BATCHES = 1  # the model runs once for each tensor, and a ranking needs no precision


def harms(graph: Graph, noises: Mapping[str, float], batches: Sequence[Batch]) -> dict[str, float]:
    """For each tensor, the outputs' squared error when it alone gets noise of this mean square."""
    if len(noises) < 2:
        return dict.fromkeys(noises, 1.0)
    trial = Trial(graph, batches[:_BATCHES])
    noisy, switch = _with_noise(graph, noises)
    session = Session(noisy, engine="onnxruntime")
    found = {}
    for index, name in enumerate(progress.track(noises, "Ranking layers")):
        errors = trial.errors(session, {switch: np.array(index)})
        found[name] = min(max(errors.values()), 1e3) ** 2
    return found


def _with_noise(graph: Graph, noises: Mapping[str, float]) -> tuple[Graph, str]:
    """One graph for all of the runs, and the name of its input that says which tensor gets noise."""
    noisy = graph.copy()
    main = noisy.model.graph
    tensors = {value.name: value for value in values.values_in(main)}
    following = dict(zip([None, *main], [*main, None]))
    with GraphBuilder(noisy) as builder:
        switch = builder.input(builder.value_names.new("noisy"), np.int64, [])
        outputs = {str(value.name): value for value in main.outputs}
        for index, (name, mean_square) in enumerate(noises.items()):
            value = tensors[name]
            readers = list(value.uses())
            with builder.within(main):
                builder.seek(following[value.producer()])
                disturbed = _disturbed(Tensor(value), switch.eq(index), math.sqrt(mean_square), seed=index).value
            for node, position in readers:
                node.replace_input_with(position, disturbed)
            if name in outputs:
                outputs[name] = disturbed
        builder.set_outputs(outputs)
    return noisy, str(switch.name)


def _disturbed(x: Tensor, is_chosen: Tensor, deviation: float, seed: int) -> Tensor:
    reach = deviation * math.sqrt(3)
    return cond(
        is_chosen, lambda: [x + op.RandomUniformLike(x, low=-reach, high=reach, seed=float(seed))], lambda: [x]
    )[0]
