"""Models as users write them."""

from tests.tensorflow_import.zoo import keras_models, modules, pipelines, sessions
from tests.tensorflow_import.zoo.saving import ZOO

__all__ = ["ZOO", "keras_models", "modules", "pipelines", "sessions"]
