"""Classical models in TensorFlow, against the libraries that trained them, and their ops against onnxruntime."""

import numpy as np
import onnx
import pytest

import graphport as gp
from tests.export_cases.one_op import assert_same
from tests.models import stock
from tests.tensorflow_export.helper import loaded, serve

skl2onnx = pytest.importorskip("skl2onnx")
from sklearn import ensemble, impute, linear_model, neural_network, pipeline, preprocessing, svm, tree  # noqa: E402
from sklearn.feature_extraction import text  # noqa: E402

RNG = np.random.default_rng(0)
X = RNG.normal(size=(160, 4)).astype("f").round(1)
X[:, 3] = RNG.integers(3, size=160)
SCORE = X[:, 0] + X[:, 1] * X[:, 2] + X[:, 3] / 2
TWO = (SCORE > 0.5).astype(int) * 7
FOUR = np.array(["a", "b", "c", "d"])[np.digitize(SCORE, [-0.5, 0.5, 1.5])]
UNSEEN = (X + RNG.normal(0, 0.3, X.shape) * [1, 1, 1, 0]).astype("f")[:50]
SMALL = {"n_estimators": 5, "random_state": 0}


def piped(*steps):
    return pipeline.make_pipeline(*steps, linear_model.Ridge())


ESTIMATORS = {
    "tree": (tree.DecisionTreeClassifier(random_state=0), FOUR),
    "stump that is a leaf": (tree.DecisionTreeRegressor(min_samples_split=999), SCORE),
    "forest of two classes": (ensemble.RandomForestClassifier(**SMALL), TWO),
    "forest of two targets": (ensemble.ExtraTreesRegressor(**SMALL), np.stack([SCORE, X[:, 0]], 1)),
    "boosting of two classes": (ensemble.GradientBoostingClassifier(**SMALL), TWO),
    "boosting of four classes": (ensemble.GradientBoostingClassifier(**SMALL), FOUR),
    "logistic of two classes": (linear_model.LogisticRegression(), TWO),
    "logistic of four classes": (linear_model.LogisticRegression(), FOUR),
    "linear svc": (svm.LinearSVC(), FOUR),
    "svc of two classes": (svm.SVC(kernel="poly", coef0=1), TWO),
    "svc of four classes": (svm.SVC(), FOUR),
    "svc with probabilities": (svm.SVC(probability=True, random_state=0), FOUR),
    "svr": (svm.SVR(kernel="sigmoid", gamma=0.1), SCORE),
    "perceptron": (neural_network.MLPClassifier([8], max_iter=20, random_state=0), FOUR),
    "scalers": (piped(preprocessing.StandardScaler(), preprocessing.Normalizer("l1")), SCORE),
    "imputer": (piped(impute.SimpleImputer(), preprocessing.Binarizer(threshold=0.25)), SCORE),
}


def in_tensorflow(proto, x, folder):
    results = serve(loaded(proto, folder), {proto.graph.input[0].name: x})
    return [results[output.name].numpy() for output in proto.graph.output]


def assert_predicts_alike(estimator, proto, x, folder):
    first, *scores = in_tensorflow(proto, x, folder)
    wanted = estimator.predict(x)
    if wanted.dtype.kind == "f":
        np.testing.assert_allclose(first.reshape(wanted.shape), wanted, 1e-4, 1e-5)
    else:
        assert first.astype(wanted.dtype).tolist() == wanted.tolist()
    if hasattr(estimator, "predict_proba"):
        np.testing.assert_allclose(scores[0], estimator.predict_proba(x), 1e-4, 1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_scikit_learn(name, tmp_path):
    estimator, target = ESTIMATORS[name]
    assert_predicts_alike(estimator.fit(X, target), skl2onnx.to_onnx(estimator, X[:1]), UNSEEN, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("target", [SCORE, TWO // 7, np.unique(FOUR, return_inverse=True)[1]], ids=["1", "2", "4"])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosting_libraries_with_missing_values(library, target, tmp_path):
    module, converters = pytest.importorskip(library), pytest.importorskip("onnxmltools")
    kind = "Regressor" if target.dtype.kind == "f" else "Classifier"
    estimator = getattr(module, {"xgboost": "XGB", "lightgbm": "LGBM"}[library] + kind)(n_estimators=8, n_jobs=1)
    train, test = (np.where(np.random.default_rng(1).random(x.shape) < 0.1, np.nan, x) for x in (X, UNSEEN))
    estimator.fit(train, target, **({"categorical_feature": [3]} if library == "lightgbm" else {}))
    types = [("x", converters.convert.common.data_types.FloatTensorType([None, 4]))]
    assert_predicts_alike(
        estimator, getattr(converters, f"convert_{library}")(estimator, initial_types=types), test, tmp_path
    )


@pytest.mark.parametrize("options", [{}, {"ngram_range": (1, 2), "token_pattern": r"\b\w+\b"}, {"analyzer": "char"}])
def test_text_vectorizers(options, tmp_path):
    texts = np.array(["The cat sat.", "a DOG, and the cat", "dogs sat on 12 mats", "?"], object)
    proto = skl2onnx.to_onnx(text.TfidfVectorizer(**options).fit(texts), texts[:1], options={"locale": "C"})
    np.testing.assert_allclose(in_tensorflow(proto, texts, tmp_path)[0], stock(proto, {"X": texts})["variable"], 1e-5)


def single(op_type, inputs, results, domain="ai.onnx.ml", version=3, **attributes):
    def port(name, dtype, shape=None):
        return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    feeds = {f"x{k}": x for k, x in enumerate(inputs)}
    outputs = [port(f"y{k}", dtype) for k, dtype in enumerate(results)]
    node = onnx.helper.make_node(op_type, feeds, [y.name for y in outputs], domain=domain, **attributes)
    graph = onnx.helper.make_graph(
        [node], "g", [port(k, x.dtype, [None, *x.shape[1:]]) for k, x in feeds.items()], outputs
    )
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid(domain, version)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


WORDS = np.array([["one, two;three", ""], ["é ü", "a,bb,,ccc"]], object)
TOKENS = {"domain": "com.microsoft", "version": 1, "pad_value": "#"}
OPS = {
    "separators": single("Tokenizer", [WORDS], "O", separators=[",", "[; ]"], mark=1, mincharnum=2, **TOKENS),
    "characters": single("Tokenizer", [WORDS[:, 0]], "O", separators=[""], mark=0, mincharnum=1, **TOKENS),
    "one-hot text": single("OneHotEncoder", [WORDS], "f", cats_strings=["", "é ü"]),
    "one-hot floats": single("OneHotEncoder", [X[:9, 3]], "f", cats_int64s=[2, 0]),
    "features": single("FeatureVectorizer", [X[:5], X[:5, :2]], "f", inputdimensions=[3, 4]),
    "integer imputer": single(
        "Imputer", [np.int64([[0, 3], [3, 1]])], "q", imputed_value_int64s=[7, 8], replaced_value_int64=3
    ),
    **{norm: single("Normalizer", [abs(X[:5]) * [[1], [0], [1], [1], [1]]], "f", norm=norm) for norm in ("MAX", "L2")},
    **{
        name: single(
            "LinearRegressor",
            [X[:9, 3:]],
            "f",
            coefficients=[0.2, 0.4],
            intercepts=[0.1, 0.0],
            targets=2,
            post_transform=name,
        )
        for name in ("SOFTMAX_ZERO", "LOGISTIC")
    },
    "probit": single(
        "LinearRegressor", [X[:9, 3:]], "f", coefficients=[0.2], intercepts=[0.3], post_transform="PROBIT"
    ),
    "float imputer": single(
        "Imputer", [np.float32([[np.nan, 3]])], "f", imputed_value_floats=[7.0], replaced_value_float=np.nan
    ),
    "one class": single("SVMRegressor", [X], "f", coefficients=X[0], rho=[0.123], one_class=1, kernel_params=[0.0] * 3),
}


@pytest.mark.parametrize("name", OPS)
def test_an_op_gives_onnxruntimes_results(name, tmp_path):
    proto, feeds = OPS[name]
    assert_same(serve(loaded(proto, tmp_path), feeds), stock(proto, feeds))


@pytest.mark.parametrize("seed", range(8))
def test_random_forests_with_every_test_and_hostile_values(seed, tmp_path):
    """Complete trees of seven nodes, whose eight leaves score one of two targets."""
    rng, trees = np.random.default_rng(seed), 3
    hostile = np.float32([-np.inf, -1, 0, 1, np.inf, np.nan])
    modes = rng.integers(7, size=7 * trees)
    local, tree_of = np.arange(7 * trees) % 7, np.arange(7 * trees) // 7
    is_last = local >= 3
    left = np.where(is_last, 8 * tree_of + 2 * (local - 3), 7 * tree_of + 2 * local + 1)
    members = [
        value for _ in range((modes == 6).sum()) for value in (*rng.choice(hostile[1:4], 2, replace=False), np.nan)
    ]
    tensors = {
        "nodes_modes": modes.astype(np.uint8),
        "nodes_splits": rng.choice(hostile[:5], len(modes)),
        "leaf_weights": rng.normal(size=8 * trees).astype("f"),
        "membership_values": np.float32(members),
    }
    proto, feeds = single(
        "TreeEnsemble",
        [rng.choice(hostile, (200, 3))],
        "f",
        version=5,
        n_targets=2,
        aggregate_function=seed % 4,
        tree_roots=range(0, 7 * trees, 7),
        nodes_featureids=rng.integers(3, size=len(modes)),
        nodes_missing_value_tracks_true=rng.integers(2, size=len(modes)),
        nodes_truenodeids=left,
        nodes_falsenodeids=left + 1,
        nodes_trueleafs=is_last.astype(int),
        nodes_falseleafs=is_last.astype(int),
        leaf_targetids=rng.integers(2, size=8 * trees),
        **{name: onnx.numpy_helper.from_array(array) for name, array in tensors.items() if array.size},
    )
    assert_same(serve(loaded(proto, tmp_path), feeds), stock(proto, feeds))


def test_an_unknown_category_is_an_error_where_the_model_says_so(tmp_path):
    proto, _ = single("OneHotEncoder", [np.int64([1])], "f", cats_int64s=[1, 2], zeros=0)
    with pytest.raises(Exception, match="categories"):
        serve(loaded(proto, tmp_path), {"x0": np.int64([3])})


def test_a_zipmap_is_no_obstacle_to_cutting_or_to_another_opset(tmp_path):
    estimator = linear_model.LogisticRegression().fit(X, TWO)
    proto = skl2onnx.to_onnx(estimator, X[:1])
    gp.save(gp.load(proto), tmp_path / "old.onnx", opset=15)
    assert stock(tmp_path / "old.onnx", {"X": X})["output_probability"] == stock(proto, {"X": X})["output_probability"]
    labels = gp.Session(gp.load(proto, outputs="output_label")).run({"X": X})["output_label"]
    assert labels.tolist() == estimator.predict(X).tolist()
