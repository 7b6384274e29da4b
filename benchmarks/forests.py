"""Forests of 500 trees on 10,000 rows: the SavedModel that graphport writes, against onnxruntime on the ONNX file."""

import argparse
import os
import tempfile

os.environ.update(ORT_DISABLE_TELEMETRY="1", TF_CPP_MIN_LOG_LEVEL="3")

import numpy as np
import onnxruntime as ort
import skl2onnx
import tensorflow as tf
from sklearn import datasets, ensemble
from timing import duration, in_turns, machine, table

import graphport as gp

FORESTS = {
    "random forest, fully grown": ensemble.RandomForestClassifier(500, max_samples=2000, random_state=0),
    "random forest, depth 10": ensemble.RandomForestRegressor(500, max_depth=10, max_features=4, max_samples=2000),
    "gradient boosting, depth 6": ensemble.GradientBoostingClassifier(
        n_estimators=500, max_depth=6, max_features=2, subsample=0.2, random_state=0
    ),
}


def measure(name: str, forest, x: np.ndarray, y: np.ndarray) -> list[str]:
    options = {"zipmap": False} if hasattr(forest, "predict_proba") else None
    model = skl2onnx.to_onnx(forest.fit(x[10_000:], y[10_000:]), x[:1], options=options)
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), settings)
    with tempfile.TemporaryDirectory() as folder:
        gp.save(gp.load(model), folder, "savedmodel")
        loaded = tf.saved_model.load(folder)
    serve = loaded.signatures["serving_default"]
    rows = x[:10_000]
    scores = model.graph.output[-1].name
    np.testing.assert_allclose(serve(X=tf.constant(rows))[scores], session.run([scores], {"X": rows})[0], atol=1e-4)
    theirs, ours = in_turns([lambda: session.run(None, {"X": rows}), lambda: serve(X=tf.constant(rows))], rounds=2)
    return [name, duration(theirs), duration(ours), f"{ours / theirs:.1f}×"]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    x, y = datasets.make_classification(15_000, 20, n_informative=10, random_state=0)
    rows = [measure(name, forest, x.astype(np.float32), y) for name, forest in FORESTS.items()]
    print(machine("graphport", "onnxruntime", "tensorflow"))
    print(table(["Forest (CPU time, one thread)", "onnxruntime", "TensorFlow", "Ratio"], rows))
