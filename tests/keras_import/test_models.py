"""Whole models, against the Keras that wrote them."""

import numpy as np
import pytest

from tests.keras_import.oracle import check, library
from tests.keras_import.zoo import ZOO

pytestmark = pytest.mark.filterwarnings("ignore")  # Keras's advice on the models

QUICK = {
    "frozen_backbone-tf_keras.h5",
    "layer_shared_by_two_models-keras.keras",
    "masked_transformer-keras.keras",
    "translator-tf_keras.h5",
}

APPLICATIONS = """
    ConvNeXtTiny DenseNet121 EfficientNetB0 EfficientNetV2B0 InceptionResNetV2 InceptionV3 MobileNet MobileNetV2
    MobileNetV3Small NASNetMobile ResNet50 ResNet50V2 VGG16 Xception
""".split()  # noqa: SIM905
# Those that Keras 3 lacks, and those with layers or functions of their own.
KERAS_2_APPLICATIONS = [
    "ConvNeXtTiny",
    "EfficientNetB0",
    "InceptionResNetV2",
    "MobileNetV3Small",
    "RegNetY002",
    "ResNetRS50",
]


def cases():
    for name, (build, writers) in ZOO.items():
        for writer in writers:
            label = f"{name}-{writer}"
            yield pytest.param(build, writer, id=label, marks=[] if label in QUICK else [pytest.mark.slow])


@pytest.mark.parametrize(("build", "writer"), list(cases()))
def test_models(build, writer, tmp_path):
    keras = library(writer)
    built = build(keras, keras.layers)
    model, arrays = built if isinstance(built, tuple) else (built, None)
    check(model, writer, tmp_path, arrays)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "writer"),
    [*((name, "keras.keras") for name in APPLICATIONS), *((name, "tf_keras.h5") for name in KERAS_2_APPLICATIONS)],
)
def test_applications(name, writer, tmp_path):
    """One of each family; its other members differ only in size."""
    model = getattr(library(writer).applications, name)(weights=None, input_shape=(75, 75, 3), include_top=False)
    images = np.random.default_rng(0).uniform(0, 2, (1, 75, 75, 3)).astype(np.float32)
    check(model, writer, tmp_path, [images], tolerance=1e-3)
