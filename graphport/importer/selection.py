"""Which part of a model to read."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from graphport.errors import InvalidInput

Sizes = Sequence[int | str | None]

_TENSOR_WITH_SIZES = re.compile(r"(.+:\d+)\[([-?\w, ]*)\]")
_NAME_WITH_SIZES = re.compile(r"(.+)\[([-?\d ]+,[-?\d, ]+)\]")  # at least two, since "x[0]" may be a name


@dataclass(frozen=True)
class Selection:
    """Names are as the user typed them. None leaves the choice to the model."""

    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    shapes: Mapping[str, Sizes] = field(default_factory=dict)
    signature: str | None = None
    tag: str | None = None
    checks: bool = field(default=True, compare=False)  # whether to import assertions, which no output needs
    custom_layers: Mapping[str, Callable[..., object]] = field(default_factory=dict, compare=False)

    @classmethod
    def typed(
        cls,
        inputs: Sequence[str] | None,
        outputs: Sequence[str] | None,
        shapes: Mapping[str, Sizes] | None,
        signature: str | None,
        tag: str | None,
    ) -> Selection:
        """From a caller's arguments, where one name may stand for a list and an input may be `name:0[1,224,224,3]`."""
        if isinstance(inputs, str):
            inputs = [inputs]
        if isinstance(outputs, str):
            outputs = [outputs]
        if outputs is not None and not outputs:
            raise InvalidInput("At least one output is needed")
        fixed = dict(shapes or {})
        names = []
        for spelling in inputs or ():
            match = _TENSOR_WITH_SIZES.fullmatch(spelling) or _NAME_WITH_SIZES.fullmatch(spelling)
            names.append(match[1] if match else spelling)
            if match:
                fixed[match[1]] = parse_sizes(match[2])
        fixed = {name: _without_negatives(sizes) for name, sizes in fixed.items()}
        return cls(None if inputs is None else names, outputs, fixed, signature, tag)

    def whole(self) -> Selection:
        """The same model, from its own inputs to its own outputs."""
        shapes = {name: sizes for name, sizes in self.shapes.items() if name not in (self.inputs or ())}
        return replace(self, inputs=None, outputs=None, shapes=shapes)


def _without_negatives(sizes: Sizes) -> Sizes:
    """A negative size means an unknown one."""
    return [None if isinstance(size, int) and size < 0 else size for size in sizes]


def parse_sizes(text: str) -> Sizes:
    """`1,?,224` or `[batch, -1, 224]`: each a size, a name, or unknown."""
    sizes: list[int | str | None] = []
    for word in filter(None, re.split(r"\s*,\s*", text.strip("[]() "))):
        if word in ("?", "-1", "None"):
            sizes.append(None)
        elif word.isidentifier() or (word.isdecimal() and len(word) < 19):
            sizes.append(int(word) if word.isdecimal() else word)
        else:
            raise InvalidInput(f"{word!r} in the shape {text!r} is not a size, a name or '?'")
    return sizes
