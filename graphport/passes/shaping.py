"""Shape arithmetic that the inferred shapes make needless."""

from __future__ import annotations

from graphport.ir import Tensor


def fixed_target(x: Tensor, shape: Tensor) -> list[int] | None:
    """A constant that means to a Reshape without `allowzero` what `shape` means to one with it."""
    wanted, source = shape.items, x.known_shape or ()
    if wanted is None:
        return None
    sizes = [size if isinstance(size, int) and size > 0 else None for size in wanted]
    copied = [size or (0 if source[i : i + 1] == (wanted[i],) else None) for i, size in enumerate(sizes)]
    if None not in copied:
        return copied  # type: ignore[return-value]
    # -1 beside a copied size would be undefined once that size is 0.
    return [size or -1 for size in sizes] if sizes.count(None) == 1 else None
