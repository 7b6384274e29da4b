"""Special functions."""

import functools
from collections.abc import Callable

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor
from graphport.maths import special

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Erfc": special.erfc,
    "Erfinv": special.erfinv,
    "Ndtri": special.ndtri,
    "Lgamma": special.lgamma,
    "Digamma": special.digamma,
    "Polygamma": special.polygamma,
    "Zeta": special.zeta,
    "Igamma": functools.partial(special.incomplete_gamma, upper=False),
    "Igammac": functools.partial(special.incomplete_gamma, upper=True),
    "Betainc": special.betainc,
    "BesselI0": functools.partial(special.bessel_i, order=0, scaled=False),
    "BesselI1": functools.partial(special.bessel_i, order=1, scaled=False),
    "BesselI0e": functools.partial(special.bessel_i, order=0, scaled=True),
    "BesselI1e": functools.partial(special.bessel_i, order=1, scaled=True),
}


@tf_rule(*_FUNCTIONS)
def special_function(*inputs: Tensor, op_name: str) -> Tensor:
    return _FUNCTIONS[op_name](*inputs)
