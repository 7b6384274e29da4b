"""Runs a StableHLO module on IR tensors, with its function calls inlined."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, replace

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.driver import Driver, as_tensors
from graphport.importer.limits import most_steps
from graphport.importer.tensorflow.stablehlo.program import Block, Module, Operation, TensorType
from graphport.importer.tensorflow.stablehlo.registry import ELEMENTWISE, RULES
from graphport.ir import Tensor, constant, dims, op, vector
from graphport.ir.rules import Rule, load_rules
from graphport.maths.axes import ranked
from graphport.maths.checks import checked

Values = MutableMapping[int, Tensor]

_DEEPEST = 60  # calls and regions within each other
_DEFAULTS = {"backend_config": "", "called_computations": []}


class Translator:
    def __init__(self, module: Module, driver: Driver) -> None:
        load_rules(f"{__package__}.rules")
        self.module = module
        self._driver = driver
        self._conditions: list[Tensor] = []  # on the inputs' shapes
        self._scope = driver.builder.scope
        self._unexpanded: dict[Tensor, Tensor] = {}
        self.iota_axes: dict[Tensor, int] = {}  # the axis along which each iota counts
        self._depth = 0
        self._steps_left = most_steps(module.size)

    def run_main(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        self._refuse_unknown_operations()
        main = self.function("main")
        if len(arguments) != len(main.block.arguments):
            raise InvalidModel(f"its module takes {len(main.block.arguments)} arguments, but gets {len(arguments)}")
        results = main(list(map(self._fitted, arguments, main.block.types)))
        is_fit = constant(True)
        for condition in self._conditions:
            is_fit = condition & is_fit
        return [
            checked(y, is_fit, "the inputs' shapes must be those that the function was exported for") for y in results
        ]

    def function(self, name: str) -> Region:
        if name not in self.module.functions:
            raise InvalidModel(f"its module has no function {name!r}")
        return Region(self, self.module.functions[name], {})

    def require(self, condition: Tensor) -> None:
        """Make the model fail unless this holds."""
        if self._driver.builder.scope is not self._scope:
            raise Unsupported("its module asserts a shape within a loop or a branch")
        self._conditions.append(condition)

    def expanded(self, small: Tensor, shape: Tensor) -> Tensor:
        """StableHLO spells out every broadcast. The IR's elementwise ops need none, so most of these go unused."""
        large = small.expand(shape)
        if large != small:
            self._unexpanded[large] = small
        return large

    def unexpanded(self, x: Tensor) -> Tensor:
        return self._unexpanded.get(x, x)

    def run(self, region: Region, arguments: Sequence[Tensor], wanted: Sequence[int]) -> list[Tensor]:
        self._depth += 1
        if self._depth > _DEEPEST:
            raise Unsupported(f"its module's functions are recursive, or nested more than {_DEEPEST} deep")
        values = ChainMap(dict(zip(region.block.arguments, arguments, strict=True)), region.outer)
        for operation in region.block.operations:
            results = self._apply(operation, values, region.is_lifted)
            values.update(zip(operation.results, results, strict=True))
        self._depth -= 1
        return [values[number] for number in wanted]

    def _apply(self, operation: Operation, values: Values, is_lifted: bool) -> list[Tensor]:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise Unsupported("expanding its module's function calls takes too many operations")
        name = _rule_name(operation)
        types = list(map(_tensor_type, operation.types))
        operands = [values[number] for number in operation.operands]
        if name == "func.call":
            return replace(self.function(str(operation.attributes["callee"])), is_lifted=is_lifted)(operands)
        if is_lifted and name not in (*ELEMENTWISE, "constant"):
            raise Unsupported(f"its module has a {name} where only elementwise operations are supported")
        rule = ELEMENTWISE.get(name) or RULES[name]
        regions = [Region(self, block, values) for block in operation.regions]
        options = operation.attributes.get("mhlo.backend_config")
        keywords = {**operation.attributes, "options": options, "types": types, "regions": regions, "translator": self}
        try:
            rule.refuse_unread(operation.attributes, _DEFAULTS)
            if name in ELEMENTWISE:
                results = [self._elementwise(rule, operands, rule.select(keywords))]
            else:
                results = as_tensors(self._driver.invoke(rule, operands, rule.select(keywords))[: len(types)])
        except Unsupported as error:
            if not regions:
                raise Unsupported(f"in its module's {name}: {error.describe()}") from None
            raise
        return results if is_lifted else list(map(_declared, results, types))

    def _elementwise(self, rule: Rule, operands: Sequence[Tensor], keywords: dict[str, object]) -> Tensor:
        [result] = as_tensors(self._driver.invoke(rule, list(map(self.unexpanded, operands)), keywords))
        largest = max(operands, key=lambda x: (x.rank, x not in self._unexpanded))
        if largest in self._unexpanded:
            return self.expanded(result, largest.dims())
        if result.rank == largest.rank and dims.may_equal(result.shape, largest.shape):
            return result.assume(largest.shape)
        return result.expand(largest.dims())

    def _fitted(self, x: Tensor, kind: TensorType | str) -> Tensor:
        """An argument, with the sizes that the module fixes."""
        kind = _tensor_type(kind)
        x = ranked(x, len(kind.shape))
        if x.dtype != kind.dtype or not dims.may_equal(x.shape, kind.shape):
            raise InvalidModel(f"its module takes {kind.dtype}{dims.show(kind.shape)}, but gets {x}")
        unproven = {axis: size for axis, size in enumerate(kind.shape) if size is not None and x.shape[axis] != size}
        if not unproven:
            return x
        is_fit = x.dims()[list(unproven)].eq(vector(*unproven.values()))
        x = checked(x, is_fit, f"an input must have the shape {dims.show(kind.shape)}")
        return op.Identity(x).assume(kind.shape)

    def _refuse_unknown_operations(self) -> None:
        """All at once, as far as they can be reached."""
        unknown = set()
        visited = {"main"}
        blocks = [self.function("main").block]
        while blocks:
            for operation in blocks.pop().operations:
                name = _rule_name(operation)
                if name not in RULES and name not in ELEMENTWISE and name != "func.call":
                    unknown.add(name)
                blocks += operation.regions
                callee = operation.attributes.get("decomposition" if name == "composite" else "callee")
                if isinstance(callee, str) and callee not in visited:
                    visited.add(callee)
                    blocks.append(self.function(callee).block)
        if unknown:
            raise Unsupported(f"graphport has no rule for these operations of its module: {', '.join(sorted(unknown))}")


@dataclass(frozen=True)
class Region:
    """A block that can be called on tensors."""

    translator: Translator
    block: Block
    outer: Values
    is_lifted: bool = False  # whether it was written for scalars, and is given whole tensors

    def __call__(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        return self.translator.run(self, arguments, self.block.returned)

    def lifted(self) -> Region:
        return replace(self, is_lifted=True)


def _rule_name(operation: Operation) -> str:
    if operation.name == "custom_call":
        return f"@{operation.attributes['call_target_name']}"
    if operation.name == "composite":
        name = f"@{operation.attributes['name']}"
        if name in RULES or name in ELEMENTWISE:
            return name
    return operation.name


def _tensor_type(kind: TensorType | str) -> TensorType:
    if isinstance(kind, str):
        raise Unsupported(f"its module has a value of the type {kind}")
    return kind


def _declared(result: Tensor, kind: TensorType) -> Tensor:
    if result.dtype != kind.dtype:
        raise Unsupported(f"its module has a {kind.dtype} where graphport computes {result}")
    return result.assume(kind.shape)
