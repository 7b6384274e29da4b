"""`Trainer`: one optimizer step at a time."""

from __future__ import annotations

import contextlib
import gc
import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from graphport import sources
from graphport.datasets.labels import labels_of, set_labels
from graphport.errors import Diverged, InvalidInput, Unsupported, naming_file
from graphport.ir import Array, Graph, Port, garbage
from graphport.ir.graph import require_graph
from graphport.ir.names import listed
from graphport.runtime.kernels import threads as kernel_threads
from graphport.training import checks, identity, signals, updates
from graphport.training.losses import CLASS_WEIGHT, IGNORED, Classification, LossOptions, Tally
from graphport.training.model import Model, working_copy
from graphport.training.modes import RANDOM_KEY
from graphport.training.objective import GRADIENT, LOSS, NEXT, PREDICTION, Computation, Objective, Task
from graphport.training.optimizers import SGD, Setting, optimizer_named
from graphport.training.prefix import Features
from graphport.training.selection import suitable_rate
from graphport.training.state import Gradient, Parameter, RowGradient, State, Table
from graphport.training.stepgraph import step_graph

Feeds = Mapping[str, ArrayLike]
ClassWeight = Sequence[float] | str | None

BALANCED = "balanced"

_ADVICE = "Try a lower learning rate. The last weights that gave a finite loss are kept"
_NOTHING = Tally()
_WORTH_COLLECTING = 1 << 23  # bytes


class _Batch(NamedTuple):
    arrays: dict[str, Array]
    computation: Computation
    part: int = 0


class _Forward(NamedTuple):
    """A run as far as its loss. The other outputs are computed as they are asked for."""

    loss: float
    tally: Tally  # empty, unless it was asked for
    others: Iterator[tuple[str, Array]]


class Trainer:
    """Fine-tunes a copy of a model's weights. Threads that share a trainer take turns.

    `loss` is "mse", "cross_entropy", "binary_cross_entropy" or the name of an output. `output` says which of several
    the loss is for, and `class_axis` where its classes lie. The cross-entropies take `label_smoothing`, a label to
    ignore, and a `class_weight` for each class, or "balanced" for `fit` to find them.

    `optimizer` is "sgd", "adam" or "adamw"; `settings` are its `momentum`, `weight_decay`, `betas` and `eps`, which
    default to PyTorch's. `lr` defaults to a rate that suits the trained weights, and may be changed between steps.
    Each update takes the mean gradient of `accumulate` batches, scaled down to a norm of `clip_norm`.

    `trainable` holds names or globs of weights or nodes, and defaults to the model's parameters. With `lora`, adapters
    of that rank are trained in their place. `train_mode` switches dropout and batch statistics on or off; by default
    they are as in the file. `seed` decides how adapters start and what dropout draws.
    """

    state: State

    def __init__(
        self,
        graph: Graph,
        loss: str = "mse",
        optimizer: str = "adamw",
        lr: float | None = None,
        threads: int | None = None,
        *,
        trainable: str | Iterable[str] | None = None,
        output: str | None = None,
        class_axis: int | None = None,
        lora: int | None = None,
        lora_alpha: float | None = None,
        train_mode: bool | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        class_weight: ClassWeight = None,
        label_smoothing: float = 0.0,
        ignore_label: int = IGNORED,
        seed: int = 0,
        **settings: Setting | None,
    ) -> None:
        require_graph(graph)
        if threads is not None and threads < 1:
            raise InvalidInput(f"threads must be at least 1, not {threads}")
        self.loss = loss
        self.optimizer_name = optimizer
        self.optimizer = optimizer_named(optimizer, **settings)
        self.threads = threads
        self.clip_norm = None if clip_norm is None else checks.positive("clip_norm", clip_norm)
        self.accumulate = checks.whole("accumulate", accumulate, 1)
        self.task = Task(
            loss=loss,
            output=output,
            options=LossOptions(
                class_axis,
                checks.non_negative("label_smoothing", label_smoothing, below=1),
                checks.whole("ignore_label", ignore_label, -(1 << 31)),
            ),
            trainable=None if trainable is None else listed(trainable),
            lora=None if lora is None else checks.whole("lora", lora, 1),
            lora_alpha=None if lora_alpha is None else checks.positive("lora_alpha", lora_alpha),
            train_mode=bool(train_mode),
            seed=checks.whole("seed", seed, 0),
        )
        self.labels = labels_of(graph)  # the classes' names, which go into the tuned model
        self.lr_factor = 1.0  # from the schedule, while `fit` runs
        self.tally: Tally | None = None  # unless it is None, each batch's loss and metric are added to it
        self._lock = threading.RLock()
        with naming_file(graph.source):
            self._build(working_copy(graph, inference_mode=train_mode is not None))
        self.class_weight = class_weight
        self.lr = self._default_rate() if lr is None else checks.non_negative("lr", lr)
        self.default_lr = self.lr if lr is None else None
        self._collector = garbage.collector_for(graph.stored_tensors())  # last, so that it is dropped last

    @property
    def trainable(self) -> list[str]:
        return list(self.state.parameters)

    @property
    def inputs(self) -> list[Port]:
        """Those of the model's inputs that the loss needs."""
        return self.objective.inputs

    @property
    def steps(self) -> int:
        """The updates since the optimizer started."""
        return self.state.steps

    @property
    def class_weight(self) -> ClassWeight:
        return self._class_weight

    @class_weight.setter
    def class_weight(self, given: ClassWeight) -> None:
        loss = self.objective.loss
        if given is not None and not isinstance(loss, Classification):
            raise InvalidInput(f"class_weight is for the cross-entropies, not for {self.loss}")
        if given is None or (isinstance(given, str) and given == BALANCED):
            self._class_weight: ClassWeight = given
            self._by_class = np.ones(1, np.float32)
            return
        if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
            raise InvalidInput(f"class_weight is {BALANCED!r} or a list with a number for each class, not {given!r}")
        numbers = [checks.non_negative("Each class weight", number) for number in given]
        classes = loss.classes if isinstance(loss, Classification) else None
        if isinstance(classes, int) and len(numbers) != classes:
            raise InvalidInput(f"There are {len(numbers)} class weights for {classes} classes")
        self._class_weight = numbers
        self._by_class = np.array(numbers, np.float32)

    @property
    def graph(self) -> Graph:
        """The model with the current weights. Later steps do not change it."""
        with self._lock:
            sources.require_unchanged(self.state.arrays())
            weights = {name: parameter.whole() for name, parameter in self.state.parameters.items()}
            graph = self._model.with_weights({**weights, **self.state.statistics})
        set_labels(graph, self.labels)
        return graph.free_when_dropped()

    def step(self, feeds: Feeds, target: ArrayLike | None = None) -> float:
        """Learn from one batch, and return its loss from before the update.

        Raises `Diverged` if the loss or a new weight is not finite, and then holds the last good weights. A step that
        is interrupted has happened wholly or not at all.
        """
        return self.step_in_parts([(feeds, target)])

    def step_in_parts(self, parts: Sequence[tuple[Feeds, ArrayLike | None]]) -> float:
        """`step` on a batch that comes in parts, so that memory holds the activations of only one."""
        with self._lock, kernel_threads.limit(self.threads), kernel_threads.keeping_workers_awake():
            if self._class_weight == BALANCED:
                raise InvalidInput("Only `fit` can balance the classes; for `step`, give a weight for each")
            is_first_step = not self.state.batches
            if is_first_step and self.state.weight_bytes() > _WORTH_COLLECTING:
                gc.collect()  # discarded graphs hold the first weights until the cycle collector runs
            needs_tally = self.tally is not None or len(parts) > 1
            tally = _NOTHING
            gradients = dict[str, Gradient]()
            for number, (feeds, target) in enumerate(parts):
                batch = self._batch(feeds, target, self.objective.backward, number)
                forward = self._proven_forward(batch, needs_tally)
                of_part, statistics = self._backward(batch, forward)
                if needs_tally:
                    tally += forward.tally
                share = forward.tally.weight / (tally.weight or 1)
                gradients = updates.blended(gradients, of_part, share)
            state = updates.accumulated(self.state, gradients, statistics)
            if state.pending_batches < self.accumulate:
                self.state = state
            else:
                self._update(state, batch.computation.session.is_native(batch.arrays))
            self._count(tally)
        return forward.loss if len(parts) == 1 else tally.mean_loss

    def flush(self) -> None:
        """Update now with the batches that have accumulated, if there are any."""
        with self._lock, kernel_threads.limit(self.threads):
            if self.state.pending_batches:
                self._update(self.state, self.state.weight_bytes() > _WORTH_COLLECTING)

    def evaluate(self, feeds: Feeds, target: ArrayLike | None = None) -> float:
        """The loss on a batch, in inference mode and with no update."""
        with self._lock, kernel_threads.limit(self.threads):
            batch = self._batch(feeds, target, self.objective.forward)
            forward = self._forward(batch, self.state, needs_tally=self.tally is not None)
            self._count(forward.tally)
        return forward.loss

    def confirm(self, feeds: Feeds, target: ArrayLike | None = None) -> None:
        """Try the current weights on a batch, as the next step would, and raise `Diverged` likewise."""
        with self._lock, kernel_threads.limit(self.threads):
            self._proven_forward(self._batch(feeds, target, self.objective.backward))

    def probe(self, feeds: Feeds, target: ArrayLike | None, state: State) -> Tally:
        """The figures of a batch in inference mode, under other weights."""
        computation = self.objective.forward if self.objective.has_modes else self.objective.backward
        with self._lock, kernel_threads.limit(self.threads):
            return self._forward(self._batch(feeds, target, computation), state, needs_tally=True).tally

    def step_graph(self) -> Graph:
        """The whole step as a graph of standard ops, which starts from the current state.

        Its inputs are the model's, `target`, and the state, which has defaults. Its outputs are `loss` and, for each
        part `NAME` of the state that changes, `next/NAME`, to be fed back.
        """
        if self.accumulate > 1:
            raise Unsupported("An exported step updates on every batch, so it cannot accumulate")
        with self._lock:
            return step_graph(self.objective, self.state, self.optimizer, self.lr, self.clip_norm, self._by_class)

    def describe(self) -> str:
        trained = f"{sum(self._sizes.values()):,} parameters in {len(self._sizes)} weights"
        return f"{trained} (the model has {self.objective.parameter_count:,}) at a learning rate of {self.lr:g}"

    def __deepcopy__(self, memo: dict[int, object]) -> Trainer:
        """A trainer that goes its own way from here. What neither of them changes stays shared."""
        with self._lock:
            twin = object.__new__(type(self))
            vars(twin).update(vars(self))
            twin.state = self.state.copy()
        twin._lock = threading.RLock()
        return twin

    def __copy__(self) -> Trainer:
        return self.__deepcopy__({})

    def __reduce__(self) -> NoReturn:
        raise Unsupported("A Trainer cannot be pickled; pickle or save its `graph`, or give `fit` a checkpoint")

    def _build(self, model: Graph) -> None:
        self.identity = {"weights": identity.of_weights(model), "structure": identity.of_structure(model)}
        self.objective = Objective(model, self.task, self.threads, sparse=self.optimizer.idle_factor(0) is not None)
        first = self.objective.take_first_values()
        self._model = Model(model, first, self.objective.adapters)
        self._sizes = {name: first[name].size for name in self.objective.trained}
        parameters = dict[str, Parameter]()
        for name in self.objective.trained:
            parameters[name] = Table.of(first[name]) if name in self.objective.tables else Parameter(first[name], ())
        statistics = {name: first[name] for name in self.objective.statistics}
        self._restart(State(parameters, statistics))

    def _default_rate(self) -> float:
        if isinstance(self.optimizer, SGD):
            return 1e-3
        return suitable_rate(sum(size for name, size in self._sizes.items() if name not in self.objective.fresh))

    def _batch(self, feeds: Feeds, target: ArrayLike | None, computation: Computation, part: int = 0) -> _Batch:
        if isinstance(feeds, Features):
            arrays = feeds | self.objective.loss.conform(target)
            computation = feeds.rest
        else:
            arrays = self.objective.conform(feeds, target)
        fed = arrays.keys() & self.state.parameters.keys()
        if fed:
            raise InvalidInput(f"{min(fed)!r} is being trained, so it cannot be fed")
        return _Batch(arrays, computation, part)

    def _forward(self, batch: _Batch, state: State, needs_tally: bool = False) -> _Forward:
        sources.require_unchanged(state.arrays())
        loss = self.objective.loss
        given = batch.arrays | {CLASS_WEIGHT: self._by_class}
        arrays = given | self._state_feeds(batch, state)
        results = batch.computation.stream(arrays)
        early = dict[str, Array]()
        try:
            while LOSS not in early or PREDICTION not in early:
                name, array = next(results)
                early[name] = array
        except InvalidInput:  # if the target is at fault, say so rather than name a node of the loss
            prediction = dict(batch.computation.only(PREDICTION).stream(arrays))[PREDICTION]
            loss.check(given, prediction.shape)
            raise
        prediction = early.pop(PREDICTION)
        loss.check(given, prediction.shape)
        value = float(early.pop(LOSS))
        tally = loss.tally(value, given, prediction) if needs_tally else _NOTHING
        return _Forward(value, tally, itertools.chain(early.items(), results))

    def _state_feeds(self, batch: _Batch, state: State) -> dict[str, Array]:
        arrays = {name: parameter.weight for name, parameter in state.parameters.items()}
        for name, input_name in self.objective.tables.items():
            table = state.parameters[name]
            assert isinstance(table, Table)
            arrays[name] = table.look_up(_rows_of(table, name, batch.arrays[input_name]))
        if self.objective.has_modes:
            arrays[RANDOM_KEY] = np.array([self.task.seed % (1 << 63), state.batches, batch.part])
        return {**arrays, **state.statistics}

    def _proven_forward(self, batch: _Batch, needs_tally: bool = False) -> _Forward:
        forward = self._forward(batch, self.state, needs_tally)
        if not math.isfinite(forward.loss):
            self._diverge(batch, forward.loss)
        self.state = self.state.proven()
        return forward

    def _backward(self, batch: _Batch, forward: _Forward) -> tuple[dict[str, Gradient], dict[str, Array]]:
        """The gradients, and the new running statistics."""
        results = dict(forward.others)
        gradients: dict[str, Gradient] = {name: results[GRADIENT + name] for name in self.state.parameters}
        for name, input_name in self.objective.tables.items():
            vectors = results[GRADIENT + name]
            gradients[name] = RowGradient(batch.arrays[input_name].flatten(), vectors.reshape(-1, vectors.shape[-1]))
        suspect = _not_finite(batch.arrays)
        if suspect is not None and not all(map(updates.is_finite, gradients.values())):
            raise Diverged(f"The gradient is not finite, and neither is {suspect!r}. The weights are unchanged")
        statistics = {name: np.array(results[NEXT + name], old.dtype) for name, old in self.state.statistics.items()}
        return gradients, statistics

    def _update(self, state: State, is_native: bool) -> None:
        lr = checks.non_negative("lr", self.lr) * self.lr_factor
        update = updates.compiled_update(state) if is_native else updates.in_numpy
        # The kernel overwrites the moments, so once it has begun there is no state to stay in.
        with signals.deferred() if is_native else contextlib.nullcontext():
            try:
                self.state = updates.updated(state, self.optimizer, lr, self.clip_norm, update)
            except updates.NotFinite as error:
                self._restart(self.state)
                (name,) = error.args
                raise Diverged(f"The update of {name!r} is not finite, though the loss is. {_ADVICE}") from None
            except MemoryError:
                self._restart(self.state)
                raise

    def _diverge(self, batch: _Batch, loss: float) -> NoReturn:
        """Go back to the weights that were last seen to be good, unless the batch is at fault."""
        before = None if self.state.previous is None else updates.undone(self.state, self.optimizer)
        suspect = _not_finite(batch.arrays)
        # An infinity may be a mask, so the batch is at fault only if the weights from before fail on it too.
        if suspect is not None and (before is None or not math.isfinite(self._forward(batch, before).loss)):
            cause = f"{suspect!r} holds values that are not finite"
            raise Diverged(f"The loss is {loss}, and {cause}. The weights are unchanged")
        if before is None and not self.steps:
            raise Diverged(f"The loss is {loss} before any update. The weights are unchanged")
        self._restart(before or self.state)
        raise Diverged(f"The loss is {loss}. {_ADVICE}")

    def _restart(self, state: State) -> None:
        self.state = state.restarted(len(self.optimizer.updater.moments))

    def _count(self, tally: Tally) -> None:
        if self.tally is not None:
            self.tally += tally


def _rows_of(table: Table, name: str, rows: Array) -> Array:
    wrong = rows[(rows < -len(table.first)) | (rows >= len(table.first))]
    if wrong.size:
        raise InvalidInput(f"The index {wrong[0]} is out of range for {name!r}, which has {len(table.first)} rows")
    return rows


def _not_finite(arrays: Mapping[str, Array]) -> str | None:
    """The name of an array that holds NaN or an infinity."""
    for name, array in arrays.items():
        if isinstance(array, np.ndarray) and array.dtype.kind in "fV" and not updates.is_finite(array):
            return name.removeprefix("graphport/")
    return None
