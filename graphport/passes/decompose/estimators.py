"""The linear models and the preprocessing of the ai.onnx.ml domain, and what its other estimators share."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.ir import Tensor, arange, concat, constant, op, values, where
from graphport.maths.checks import checked
from graphport.passes.decompose.registry import decomposition
from graphport.passes.decompose.tables import look_up


def as_rows(x: Tensor) -> Tensor:
    """A vector is one example."""
    if x.known_shape is None:
        return x.reshape(-1, x.dim(-1))
    return x.unsqueeze(0) if x.rank == 1 else x


def class_labels(numbers: Sequence[int], texts: Sequence[str]) -> Tensor:
    if not numbers and not texts:
        raise InvalidModel("it lists no class labels")
    return constant(texts, object) if texts else constant(numbers, np.int64)


def post_transformed(scores: Tensor, transform: str) -> Tensor:
    match transform:
        case "NONE":
            return scores
        case "LOGISTIC":
            return op.Sigmoid(scores)
        case "SOFTMAX":
            return op.Softmax(scores, axis=1)
        case "SOFTMAX_ZERO":
            powers = where(abs(scores) > 1e-7, op.Exp(scores - scores.max(1, keepdims=True)), 0)
            return powers / powers.sum(1, keepdims=True)
        case "PROBIT":
            return math.sqrt(2) * _rough_inverse_erf(2 * scores - 1)
    raise InvalidModel(f"there is no post_transform {transform!r}")


def _rough_inverse_erf(x: Tensor) -> Tensor:
    """Winitzki's approximation, by which both onnxruntime and ONNX's reference define PROBIT."""
    a = 0.147
    log = op.Log((1 - x) * (1 + x))
    middle = 2 / (math.pi * a) + log / 2
    return op.Sign(x) * op.Sqrt(op.Sqrt(middle * middle - log / a) - middle)


def _linear(x: Tensor, coefficients: Sequence[float], intercepts: Sequence[float], targets: int) -> Tensor:
    weights = np.array(coefficients, np.float32).reshape(targets, -1)
    scores = as_rows(x).astype(np.float32) @ constant(weights.T.copy())
    return scores + intercepts if intercepts else scores


@decomposition("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor:
    return post_transformed(_linear(x, coefficients, intercepts, targets), post_transform)


@decomposition("ai.onnx.ml.LinearClassifier", ignores=["multi_class"])  # which only tells how it was trained
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    labels = class_labels(classlabels_ints, classlabels_strings)
    count = len(classlabels_strings or classlabels_ints)
    if len(intercepts) not in (0, count) or count == 1:
        raise Unsupported("it has one score for two classes, and runtimes differ on what that means")
    scores = _linear(x, coefficients, intercepts, count)
    return labels[op.ArgMax(scores, axis=1, keepdims=0)], post_transformed(scores, post_transform)


@decomposition("ai.onnx.ml.Normalizer")
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    x = x.astype(np.float32)
    if norm == "MAX":
        length = x.max(-1, keepdims=True)
    elif norm == "L1":
        length = abs(x).sum(-1, keepdims=True)
    else:
        length = op.Sqrt((x * x).sum(-1, keepdims=True))
    return x / where(length.eq(0), 1, length)


@decomposition("ai.onnx.ml.Imputer")
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    if not values.is_float(x.dtype):
        return where(x.eq(replaced_value_int64), constant(imputed_value_int64s, x.dtype), x)
    is_missing = op.IsNaN(x) if math.isnan(replaced_value_float) else x.eq(replaced_value_float)
    return where(is_missing, constant(imputed_value_floats, x.dtype), x)


@decomposition("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(
    x: Tensor, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Tensor:
    if cats_strings:
        categories = values.as_bytes(np.array(cats_strings, object))
    else:
        categories = np.array(cats_int64s, np.int64)
        x = x.astype(np.int64)
    places = look_up(x, categories, np.arange(len(categories)), -1)
    if not zeros:
        places = checked(places, places >= 0, "a value is not among the categories")
    return places.unsqueeze(-1).eq(arange(len(categories))).astype(np.float32)


@decomposition("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(*parts: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    """Each part is cut or padded to its width."""
    columns = []
    for part, width in zip(parts, inputdimensions):
        kept = op.Flatten(as_rows(part), axis=1).astype(np.float32)[:, :width]
        columns.append(op.Pad(kept, concat([constant([0, 0, 0]), width - kept.dims(1)])).assume([None, width]))
    return concat(columns, 1)
