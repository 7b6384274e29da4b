"""Turns a model into the graphs of its loss and of that loss's gradients, with the trained weights as inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from graphport.autodiff import backward, differentiable_copy, parameters
from graphport.errors import InvalidInput
from graphport.ir import Array, Graph, GraphBuilder, Tensor, dims, values
from graphport.ir.analysis import analyze
from graphport.ir.names import resolve
from graphport.passes.pipelines import for_training, optimize
from graphport.runtime.feeds import Feeds
from graphport.runtime.session import Session
from graphport.training import modes, selection
from graphport.training.adapters import Adapter, add_adapters
from graphport.training.fresh import is_fresh
from graphport.training.losses import LOSSES, Classification, Loss, LossOptions
from graphport.training.narrowing import pick_tokens_early

# The outputs of the graphs. The last two are followed by a weight's name.
LOSS = "graphport/loss"
PREDICTION = "graphport/prediction"
GRADIENT = "graphport/gradient/"
NEXT = "graphport/next/"

SPARSE_FROM = 1 << 18  # elements in an embedding table


@dataclass(frozen=True)
class Task:
    """What is to be learned, and by which weights."""

    loss: str
    output: str | None
    options: LossOptions
    trainable: list[str] | None
    lora: int | None
    lora_alpha: float | None
    train_mode: bool
    seed: int


@dataclass(eq=False)
class Computation:
    """A graph that is compiled when it is first run."""

    graph: Graph
    threads: int | None

    @cached_property
    def session(self) -> Session:
        return Session(self.graph, self.threads, like_backward=True)

    @cached_property
    def inputs(self) -> frozenset[str]:
        return frozenset(str(value.name) for value in self.graph.model.graph.inputs)

    def stream(self, arrays: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        """Each output as soon as it exists. Arrays that the graph does not take are passed over."""
        return self.session.stream({name: array for name, array in arrays.items() if name in self.inputs})

    def only(self, *outputs: str) -> Computation:
        graph = self.graph.copy()
        builder = GraphBuilder(graph)
        builder.build({name: builder.tensor(name) for name in outputs})
        drop_unused_inputs(graph)
        return Computation(graph, self.threads)


class Objective:
    """`backward` gives the loss, the prediction, new statistics and the gradients; `forward` only the first two.

    With `sparse`, a large embedding table is not fed whole. In its place go the rows that the batch looks up, and
    `tables` names the input that holds their numbers.
    """

    def __init__(self, model: Graph, task: Task, threads: int | None, sparse: bool) -> None:
        graph = _with_trusted_names(model)
        other_names = selection.aliases(graph)
        self.loss = _loss_of(graph, task)
        self._add_loss(graph)
        self._unused = drop_unused_inputs(graph)  # such as the labels of a loss that the model has, and we do not use
        self.inputs = [port for port in model.inputs if port.name not in self._unused]
        self._feeds = Feeds(model, optional=self._unused)

        plain = None  # the graph in inference mode, if that is another
        if task.train_mode and modes.has_dropout(graph):
            plain = graph.copy()
            modes.switch_on_dropout(graph)
            optimize(plain)
        optimize(graph)
        self.parameter_count = _count_parameters(graph)
        self.trained = selection.choose(graph, task.trainable, other_names)
        self.adapters = self._adapt(graph, plain, task)
        self.fresh = {name for name in self.trained if is_fresh(graph, name)}
        norms = modes.training_batch_norms(graph, self.trained) if task.train_mode else []
        if norms and plain is None:
            plain = graph.copy()
        self.has_modes = plain is not None
        self.statistics = _with_batch_statistics(graph, norms)

        weights = graph.weights
        self._first_values = {name: weights[name] for name in (*self.trained, *self.statistics)}
        self.training = _fed(graph, self._first_values)
        self.tables = _sparse_tables(self.training, self.trained) if sparse else {}
        with_gradients = differentiated(_with_lookups(self.training, self.tables), self.trained)
        inference = self.training if plain is None else _fed(plain, self._first_values)
        self.backward = Computation(with_gradients, threads)
        self.forward = Computation(_with_lookups(inference, self.tables), threads)

    def take_first_values(self) -> dict[str, Array]:
        """Those of the trained weights and the statistics. The objective keeps none, so that they can be freed."""
        first = self._first_values
        self._first_values = {}
        return {name: array.astype(held_dtype(array.dtype), copy=False) for name, array in first.items()}

    def conform(self, feeds: Mapping[str, ArrayLike], target: ArrayLike | None) -> dict[str, Array]:
        """A batch as the graphs take it. If the model computes its own loss, the target is the input that is left."""
        if type(self.loss) is Loss and target is not None and isinstance(feeds, Mapping):
            left = [port.name for port in self.inputs if not {port.name, port.name.removesuffix(":0")} & feeds.keys()]
            if len(left) == 1:
                return self.conform({**feeds, left[0]: target}, None)
        arrays = {name: array for name, array in self._feeds.conform(feeds).items() if name not in self._unused}
        return arrays | self.loss.conform(target)

    def _add_loss(self, graph: Graph) -> None:
        with GraphBuilder(graph) as builder:
            loss, prediction = self.loss.build(builder, builder.tensor(self.loss.output))
            builder.build({LOSS: loss, PREDICTION: prediction})

    def _adapt(self, graph: Graph, plain: Graph | None, task: Task) -> list[Adapter]:
        """With LoRA, adapters are trained in place of all but the fresh weights."""
        if task.lora is None:
            return []
        fresh = [name for name in self.trained if is_fresh(graph, name)]
        pretrained = [name for name in self.trained if name not in fresh]
        settings = pretrained, task.lora, task.lora_alpha or task.lora, task.seed
        if plain is not None:
            add_adapters(plain, *settings)
        adapters = add_adapters(graph, *settings)
        self.trained = [name for adapter in adapters for name in (adapter.down, adapter.up)] + fresh
        return adapters


def differentiated(graph: Graph, names: Collection[str]) -> Graph:
    """A copy that also gives the gradients of these inputs."""
    graph = graph.copy()
    main = graph.model.graph
    inputs = {value.name: Tensor(value) for value in main.inputs}
    outputs = {str(value.name): Tensor(value) for value in main.outputs}
    with GraphBuilder(graph) as builder:
        gradients = backward({outputs[LOSS]: None}, [inputs[name] for name in names])
        return builder.build(outputs | {GRADIENT + name: gradient for name, gradient in zip(names, gradients)})


def drop_unused_inputs(graph: Graph) -> set[str]:
    main = graph.model.graph
    unused = [value for value in main.inputs if not values.is_used(value)]
    for value in unused:
        main.inputs.remove(value)
    return {str(value.name) for value in unused}


def held_dtype(dtype: np.dtype) -> np.dtype:
    """Weights in half precision are trained as float32, since small updates would vanish in them."""
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def _with_trusted_names(model: Graph) -> Graph:
    """A copy in which dimensions of one name are equal, which lets attention fuse. Each batch is checked for it."""
    graph = differentiable_copy(model, trust_names=True)
    is_stale = False
    for value in graph.model.graph.inputs:
        shape = values.shape_of(value)
        if shape is not None:
            as_in_file = tuple(public or own for public, own in zip(graph.public_shape(value) or (), shape))
            is_stale |= as_in_file != shape
            values.set_shape(value, as_in_file)
    if is_stale:
        analyze(graph)
    return graph


def _count_parameters(graph: Graph) -> int:
    weights = graph.weights
    return sum(weights[name].size for name in parameters(graph))


def _loss_of(graph: Graph, task: Task) -> Loss:
    floats = {port.name: port for port in graph.outputs if port.dtype is not None and values.is_float(port.dtype)}
    listing = ", ".join(map(repr, floats))
    if not isinstance(task.loss, str) or not {task.loss, f"{task.loss}:0"} & {*LOSSES, *floats}:
        choices = ", ".join([*LOSSES, *map(repr, floats)])
        raise InvalidInput(f"{task.loss!r} is neither a loss nor a float output of the model; choose one of {choices}")
    kind = LOSSES.get(task.loss, Loss)
    output = task.loss if kind is Loss else task.output
    if output is None:
        if len(floats) != 1:
            found = f"{len(floats)} float outputs: {listing}" if floats else "no float output"
            raise InvalidInput(f"Say which output the loss is for with `output` (--of); the model has {found}")
        (output,) = floats
    if task.options != LossOptions(task.options.class_axis) and not issubclass(kind, Classification):
        raise InvalidInput(f"label_smoothing and ignore_label are for the cross-entropies, not for {task.loss}")
    return kind(floats[resolve(output, floats, "float output")], task.options)


def _with_batch_statistics(graph: Graph, norms: list[ir.Node]) -> list[str]:
    """Switch these to training mode. Returns the names of their running statistics, whose new values are outputs."""
    if not norms:
        return []
    with GraphBuilder(graph) as builder:
        latest = modes.switch_on_batch_norms(builder, norms)
        outputs = {str(value.name): Tensor(value) for value in graph.model.graph.outputs}
        builder.build(outputs | {NEXT + name: tensor for name, tensor in latest.items()})
    return list(latest)


def _fed(graph: Graph, names: Iterable[str]) -> Graph:
    """The graph in the forms that are quickest to train, with these weights as inputs."""
    main = graph.model.graph
    with GraphBuilder(graph) as builder:
        builder.seek(main[0])
        for name in names:
            old = Tensor(main.initializers.pop(name))
            if old.value.is_graph_input():
                main.inputs.remove(old.value)
            builder.value_names.taken.discard(name)  # or the builder would search the graph for its holder
            new = builder.input(name, held_dtype(old.dtype), old.shape)
            old.value.replace_all_uses_with(new.astype(old.dtype).value)
    for_training(graph)
    pick_tokens_early(graph)
    return graph


def _sparse_tables(graph: Graph, trained: Collection[str]) -> dict[str, str]:
    """The large matrices that are only used to look up the rows that an input names, each with that input."""
    tables = {}
    for table in graph.model.graph.inputs:
        if table.name not in trained or len(table.uses()) != 1:
            continue
        (lookup,) = table.consumers()
        shape = Tensor(table).shape
        is_lookup = lookup.op_type == "Gather" and lookup.attributes.get_int("axis", 0) == 0
        is_large = len(shape) == 2 and (dims.static_size(shape) or 0) >= SPARSE_FROM
        if is_lookup and is_large and lookup.graph is table.graph:
            rows = _integer_input(lookup.inputs[1])
            if rows is not None and not lookup.outputs[0].is_graph_output():
                tables[str(table.name)] = rows
    return tables


def _integer_input(value: ir.Value | None) -> str | None:
    if value is None or not value.is_graph_input() or value.is_initializer():
        return None
    return value.name


def _with_lookups(graph: Graph, tables: Collection[str]) -> Graph:
    """A copy in which the input that was a table takes the result of the lookup instead."""
    if not tables:
        return graph
    graph = graph.copy()
    main = graph.model.graph
    for table in [value for value in main.inputs if value.name in tables]:
        (lookup,) = table.consumers()
        table.shape = lookup.outputs[0].shape
        lookup.outputs[0].replace_all_uses_with(table)
        main.remove(lookup, safe=True)
    return graph
