"""Complex numbers, Fourier transforms and spectrograms."""

from collections.abc import Callable

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor
from graphport.maths import spectral
from graphport.maths.axes import entries, ranked, single
from graphport.maths.complex import angle, complex_of, conj, imag, modulus, real
from graphport.maths.reshaping import transpose

_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "Complex": complex_of,
    "Real": real,
    "Imag": imag,
    "Conj": conj,
    "Angle": angle,
    "ComplexAbs": modulus,
}
_RANKS = {"": 1, "2D": 2, "3D": 3}


@tf_rule(*_ELEMENTWISE)
def elementwise(*inputs: Tensor, op_name: str) -> Tensor:
    return _ELEMENTWISE[op_name](*inputs)


@tf_rule("ConjugateTranspose")
def conjugate_transpose(x: Tensor, perm: Tensor) -> Tensor:
    return conj(transpose(x, perm))


@tf_rule(*(f"{kind}FFT{rank}" for kind in ("", "I") for rank in _RANKS))
def fft(z: Tensor, *, op_name: str) -> Tensor:
    kind, _, rank = op_name.partition("FFT")
    return spectral.fft(z, _RANKS[rank], inverse=kind == "I")


@tf_rule(*(f"RFFT{rank}" for rank in _RANKS))
def rfft(x: Tensor, lengths: Tensor) -> Tensor:
    return spectral.rfft(x, entries(lengths))


@tf_rule(*(f"IRFFT{rank}" for rank in _RANKS))
def irfft(z: Tensor, lengths: Tensor) -> Tensor:
    return spectral.irfft(z, entries(lengths))


@tf_rule("AudioSpectrogram")
def audio_spectrogram(x: Tensor, *, window_size: int, stride: int, magnitude_squared: bool) -> Tensor:
    return spectral.spectrogram(x, window_size, stride, squared=magnitude_squared)


@tf_rule("Mfcc")
def mfcc(
    power: Tensor,
    rate: Tensor,
    *,
    lower_frequency_limit: float,
    upper_frequency_limit: float,
    filterbank_channel_count: int,
    dct_coefficient_count: int,
) -> Tensor:
    hertz = (lower_frequency_limit, upper_frequency_limit)
    return single(spectral.mfcc(ranked(power, 3), rate, *hertz, filterbank_channel_count, dct_coefficient_count))
