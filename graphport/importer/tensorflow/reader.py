"""From a model's files to a `Graph`: restores its variables, then imports what lies between the inputs and outputs."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace

from graphport.errors import GraphportError, InvalidInput, Unsupported, abridged
from graphport.importer.driver import distinct_from
from graphport.importer.selection import Selection, Sizes
from graphport.importer.tensorflow.assertions import without_unfed_checks
from graphport.importer.tensorflow.driver import Findings, Importer
from graphport.importer.tensorflow.endpoints import describe_tensor, final_tensors
from graphport.importer.tensorflow.frames import make_function
from graphport.importer.tensorflow.program import (
    PLACEHOLDERS,
    Function,
    Node,
    Ref,
    parse_ref,
    recorded_shapes,
    tensor_name,
)
from graphport.importer.tensorflow.ranks import MOST_INPUTS, Misfit, Trial, only_rank
from graphport.importer.tensorflow.source import Endpoint, Signature, Source
from graphport.importer.tensorflow.values import Failed, Resource, Restart, Value, resolved
from graphport.importer.tensorflow.variables import Variable
from graphport.ir import Graph, GraphBuilder, Tensor, constant, values
from graphport.ir.builder import give_default
from graphport.ir.names import resolve
from graphport.passes.extract import fix_shape
from graphport.schemas.tensorflow.dtypes import RESOURCE, VARIANT, dtype_name
from graphport.schemas.tensorflow.messages import Message
from graphport.schemas.tensorflow.tensors import decode_tensor

log = logging.getLogger("graphport")


class Reader:
    def __init__(self, source: Source, selection: Selection) -> None:
        self.source = source
        self.selection = selection
        names_tensors = selection.outputs is not None and selection.signature is None
        if names_tensors and source.default_signature is None:
            key = None
        else:
            key = source.choose_signature(selection.signature)
        self.signature = Signature({}, {}, {}) if key is None else source.signature(key)
        self.inlined: Function | None = None  # the whole signature, once a name is sought inside its functions

        if selection.outputs is not None:
            self.outputs = dict(self._find(name, self.signature.outputs) for name in selection.outputs)
        elif key is not None:
            self.outputs = {name: endpoint.ref for name, endpoint in self.signature.outputs.items()}
        else:
            self.outputs = {tensor_name(ref): ref for ref in final_tensors(source)}
        if not self.outputs:
            raise InvalidInput("The model has no outputs; name some with --outputs")

        self.shapes = {self._find(name, self.signature.inputs)[1]: sizes for name, sizes in selection.shapes.items()}
        if selection.inputs is not None:
            self.inputs = dict(self._find(name, self.signature.inputs) for name in selection.inputs)
        else:
            self.inputs = {name: endpoint.ref for name, endpoint in self.signature.inputs.items()}
            optional = [ref for ref in self.shapes if self.proto(ref).op == "PlaceholderWithDefault"]
            self.inputs |= {tensor_name(ref): ref for ref in optional if ref not in self.inputs.values()}

    def main(self) -> Function:
        feeds = list(self.inputs.values())
        fetches = list(self.outputs.values())
        if self.inlined is None:
            main = self.source.library.main(feeds, fetches)
        else:
            main = make_function("", feeds, self.inlined.nodes.get, fetches)
        return main if self.selection.inputs is None else without_unfed_checks(main)

    def read(self) -> Graph:
        main = self.main()
        for ref in self._inputs_of_open_rank(main):
            rank = only_rank(functools.partial(self._accepts, main, ref))
            if rank is not None:
                self.shapes[ref] = [None] * rank
        return self._read(main, Importer)

    def _read(self, main: Function, kind: type[Importer]) -> Graph:
        findings = Findings()
        while True:
            with GraphBuilder() as builder, contextlib.suppress(Restart):
                return self._import(kind(self.source, builder, findings, self.selection.checks), main)

    # Ranks that the file leaves open

    def _inputs_of_open_rank(self, main: Function) -> list[Ref]:
        unfed = [(node.name, 0) for node in main.nodes.values() if node.op in PLACEHOLDERS]
        refs = [ref for ref in dict.fromkeys([*self.inputs.values(), *unfed]) if ref not in self.shapes]
        found = []
        for ref in refs:
            with contextlib.suppress(GraphportError):  # importing reports it
                proto = self.proto(ref)
                if self._declared_shape(ref, proto) is None and not self._is_cut(ref, proto):
                    found.append(ref)
        return found[:MOST_INPUTS]

    def _accepts(self, main: Function, ref: Ref, rank: int) -> bool:
        self.shapes[ref] = [None] * rank
        try:
            self._read(main, Trial)
        except Misfit:
            return False
        except GraphportError:  # such as another input's unknown rank, which says nothing of this one
            pass
        finally:
            del self.shapes[ref]
        return True

    # Names

    def _find(self, name: str, keys: Mapping[str, Endpoint]) -> tuple[str, Ref]:
        """The tensor that a user's name stands for, and what to call it: a signature's key, or `node:0`."""
        if name in keys:
            return name, keys[name].ref
        ref = parse_ref(name)
        if ref[0] not in self.source.library.nodes:
            inner = self._inline().nodes if self.source.library.definitions else {}
            if ref[0] not in inner or inner[ref[0]].proto is None:
                known = [*keys, *(f"{node}:0" for node in [*self.source.library.nodes, *inner] if ":" not in node)]
                return self._find(resolve(name, dict.fromkeys(known)), keys)
        describe_tensor(self.source, self.proto(ref), ref[1])
        return tensor_name(ref), ref

    def _inline(self) -> Function:
        if self.inlined is None:
            fetches = [endpoint.ref for endpoint in self.signature.outputs.values()] or final_tensors(self.source)
            self.inlined = self.source.library.main([], fetches)
        return self.inlined

    def proto(self, ref: Ref) -> Message:
        if ref[0] in self.source.library.nodes:
            return self.source.library.nodes[ref[0]]
        if self.inlined is None or ref[0] not in self.inlined.nodes:
            raise InvalidInput(f"The signature names the tensor {tensor_name(ref)!r}, which is not in the graph")
        return self.inlined.nodes[ref[0]].stored

    # Importing

    def _import(self, importer: Importer, main: Function) -> Graph:
        self._set_up(importer)
        found: dict[str, Value] = {}  # placeholders that nobody named

        def unfed(node: Node) -> Value:
            name = tensor_name((node.name, 0))
            if self.selection.inputs is not None:
                raise InvalidInput(f"the outputs also depend on {name!r}; add that to --inputs")
            if name not in found:
                found[name] = self._input(importer, name, (node.name, 0), node.stored)
            return found[name]

        importer.unfed = unfed
        arguments = {}
        for number, (name, ref) in enumerate(self.inputs.items()):
            try:
                arguments[number] = self._input(importer, name, ref, self.proto(ref))
            except GraphportError as error:
                arguments[number] = importer.fail(error)
        state = self._expose_state(importer)
        with importer.store.branch() as written:
            results = dict(zip(self.outputs, importer.run(main, arguments, main.results)))
            outputs = {name: self._output(importer, name, value) for name, value in (results | state).items()}
        self._check_state(importer, written)
        importer.raise_errors()
        if unused := set(self.shapes) - {*self.inputs.values(), *map(parse_ref, found)}:
            raise InvalidInput(f"--shape names {', '.join(sorted(map(tensor_name, unused)))}, which is not an input")

        input_names = [str(value.name) for value in importer.builder.model.graph.inputs]
        graph = importer.builder.build(distinct_from(input_names, outputs))
        if not importer.feature_inputs.finish():
            importer.findings.reads_records = True
            raise Restart
        if changed := importer.findings.changed_variables:
            listed = abridged(changed, 5)
            log.warning("The model changes variables (%s): feed each run's NAME_out to the next as NAME_in", listed)
        self._order_inputs(graph, found)
        return graph

    def _set_up(self, importer: Importer) -> None:
        """Do as TensorFlow does on loading. What fails here matters only if the outputs depend on it."""
        feeds = self.source.setup_feeds
        arguments = {number: constant(filename, object) for number, filename in enumerate(feeds.values())}
        for targets in filter(None, self.source.setup_targets):
            importer.run(self.source.library.main(list(feeds), [], targets), arguments, [])
        importer.finish_loading()

    def _input(self, importer: Importer, name: str, ref: Ref, proto: Message) -> Value:
        dtype = describe_tensor(self.source, proto, ref[1]).dtype
        shape = self._declared_shape(ref, proto)
        if dtype is None or dtype in (RESOURCE, VARIANT):
            kind = "of an unknown type" if dtype is None else f"a {dtype_name(dtype)} handle, not a tensor"
            raise Unsupported(f"{name!r} cannot be an input: it is {kind}")
        sizes: Sizes | None = shape
        if shape == () and ref in self.shapes and not self.source.graph.versions.producer:
            sizes = None  # a graph that lost its version may be from when this meant an unknown shape
        if shape is None and ref not in self.shapes and self._is_cut(ref, proto):
            sizes = self._inferred_shape(ref)
        tensor = importer.builder.input(name, dtype, sizes)
        if ref in self.shapes:
            fix_shape(tensor.value, self.shapes[ref])
        if name in self.signature.defaults:
            give_default(tensor, decode_tensor(self.signature.defaults[name], self.source.file))
            tensor.value.metadata_props[values.IN_SIGNATURE] = "true"
        if recorded_shapes(proto).get(ref[1]) not in (None, shape):
            importer.trusts_recorded_shapes = False  # the placeholder was edited after they were recorded
        return tensor

    def _declared_shape(self, ref: Ref, proto: Message) -> Sizes | None:
        shapes = [describe_tensor(self.source, proto, ref[1]).shape]
        shapes += [endpoint.shape for endpoint in self.signature.inputs.values() if endpoint.ref == ref]
        return next((shape for shape in shapes if shape is not None), None)

    def _is_cut(self, ref: Ref, proto: Message) -> bool:
        """Whether the user made an input of an inner tensor. A signature's own input takes what the signature says."""
        return bool(proto.input) and all(endpoint.ref != ref for endpoint in self.signature.inputs.values())

    def _inferred_shape(self, ref: Ref) -> Sizes | None:
        """The shape of an inner tensor, if what computes it can be imported."""
        upstream = replace(self.selection, inputs=None, outputs=[tensor_name(ref)], shapes={})
        try:
            return Reader(self.source, upstream).read().outputs[0].shape
        except GraphportError:
            return None

    def _output(self, importer: Importer, name: str, value: Value) -> Tensor:
        try:
            value = value.get() if isinstance(value, Variable) else resolved(value)
            return constant(0) if isinstance(value, Failed) else importer.after_checks(_as_output(value))
        except GraphportError as error:
            importer.fail(error.at("output", name))
            return constant(0)

    def _order_inputs(self, graph: Graph, found: Iterable[str]) -> None:
        """Named inputs as they were named, then the others as in the file. Cutting drops those that it leaves idle."""
        positions = {f"{name}:0": position for position, name in enumerate(self.source.library.nodes)}
        idle = self.selection.outputs is not None and self.selection.inputs is None
        main = graph.model.graph
        found = set(found)
        inputs = [value for value in main.inputs if values.is_used(value) or not idle]
        named = [value for value in inputs if value.name not in found]
        others = [value for value in inputs if value.name in found]
        others.sort(key=lambda value: positions.get(str(value.name), len(positions)))
        main.inputs.clear()
        main.inputs.extend(named + others)

    # State

    def _expose_state(self, importer: Importer) -> dict[str, Variable]:
        """Make an input of each variable that the model is known to change. Returns their outputs, by name."""
        variables = {r.name: r for r in importer.store.contents if isinstance(r, Variable)}
        for name in importer.findings.changed_variables:
            variable = variables[name]
            saved = variable.get().known
            fed = importer.builder.input(f"{name}_in", variable.dtype, variable.shape)
            if saved is not None:
                give_default(fed, saved)
            variable.set(fed)
        return {f"{name}_out": variables[name] for name in importer.findings.changed_variables}

    def _check_state(self, importer: Importer, written: Mapping[Resource, Value]) -> None:
        known = importer.findings.changed_variables
        lasting = [r for r in written if not isinstance(importer.store.contents[r], Failed) and r.name not in known]
        if variables := [resource.name for resource in lasting if isinstance(resource, Variable)]:
            known += variables
            raise Restart


def _as_output(value: Value) -> Tensor:
    if not isinstance(value, Tensor):
        raise Unsupported(f"a {type(value).__name__} cannot be an input or an output")
    return value
