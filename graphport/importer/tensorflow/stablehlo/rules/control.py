"""Branches, loops, composites and assertions."""

from collections.abc import Sequence

from graphport.importer.tensorflow.stablehlo.registry import CALL_ATTRIBUTES, RULES
from graphport.importer.tensorflow.stablehlo.translator import Region, Translator
from graphport.ir import Tensor, cond, loop


@RULES.on("if")
def branch(condition: Tensor, *, regions: Sequence[Region]) -> list[Tensor]:
    then, otherwise = regions
    return cond(condition, lambda: then([]), lambda: otherwise([]))


@RULES.on("case")
def case(choice: Tensor, *, regions: Sequence[Region]) -> list[Tensor]:
    """A choice that is out of range takes the last branch."""

    def choose(first: int) -> list[Tensor]:
        if first == len(regions) - 1:
            return regions[first]([])
        return cond(choice.eq(first), lambda: regions[first]([]), lambda: choose(first + 1))

    return choose(0)


@RULES.on("while")
def repeat(*start: Tensor, regions: Sequence[Region]) -> list[Tensor]:
    """What the body passes on unchanged, such as weights, stays outside the loop."""
    goes_on, body = regions
    changing = [i for i, (old, new) in enumerate(zip(body.block.arguments, body.block.returned)) if old != new]

    def whole(changed: Sequence[Tensor]) -> list[Tensor]:
        state = list(start)
        for i, x in zip(changing, changed, strict=True):
            state[i] = x
        return state

    def step(_: Tensor, *changed: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        following = body(whole(changed))
        return goes_on(following)[0], [following[i].assume(start[i].shape) for i in changing], []

    return whole(loop(step, [start[i] for i in changing], condition=goes_on(start)[0]))


@RULES.on("composite", ignores=("composite_attributes", "name", "version"))
def composite(*operands: Tensor, decomposition: str, translator: Translator) -> list[Tensor]:
    return translator.function(decomposition)(operands)


@RULES.on("@shape_assertion", ignores=(*CALL_ATTRIBUTES, "error_message"))
def shape_assertion(holds: Tensor, *sizes: Tensor, translator: Translator) -> list[Tensor]:
    translator.require(holds)
    return []
