"""Each built-in layer by its options. A row is the inputs' shapes, and layers that are each applied to those."""

import inspect

import numpy as np
import pytest

from graphport.importer.keras import supported_ops
from tests.keras_import.oracle import BOTH, KERAS_2, KERAS_3, check, library

FIRST = "channels_first"
SEQUENCE = (6, 4)
IMAGE = (9, 8, 4)
VOLUME = (5, 6, 4, 2)


def row(name, shapes, make, writers=BOTH):
    """The first writer's run is in the default suite if the row's name ends in "!"."""
    is_quick = name.endswith("!")
    return [
        pytest.param(
            writer,
            shapes if isinstance(shapes, list) else [shapes],
            make,
            id=f"{name.rstrip('!')}-{writer}",
            marks=[] if is_quick and writer == writers[0] else [pytest.mark.slow],
        )
        for writer in writers
    ]


def activations_of(keras):
    names = {name for name, _ in inspect.getmembers(keras.activations, inspect.isfunction)}
    return sorted(names - {"get", "serialize", "deserialize", "threshold"})


# fmt: off
ROWS = [
    *row("dense", SEQUENCE, lambda L: [
        L.Dense(3), L.Dense(3, "relu", use_bias=False), L.Dense(3, activation=L.LeakyReLU(0.1)),
        L.EinsumDense("abc,cde->abde", (None, 2, 3), bias_axes="de"), L.EinsumDense("...c,cd->...d", 5, "tanh", "d"),
        L.EinsumDense("abc,bcd->abd", (6, 2), bias_axes="b"), L.Identity(), L.ActivityRegularization(0.1),
    ]),
    *row("spectral normalization", (5,), lambda L: [L.SpectralNormalization(L.Dense(2))], KERAS_3),
    *row("activation layers", SEQUENCE, lambda L: [
        L.ReLU(), L.ReLU(6), L.ReLU(0.7, 0.2, 0.3), L.ReLU(negative_slope=0.1), L.ReLU(threshold=0.4), L.LeakyReLU(),
        L.ELU(0.5), L.PReLU(), L.PReLU(shared_axes=[1]), L.Softmax(), L.Softmax(1), L.Softmax([1, 2]),
    ]),
    *row("noise", SEQUENCE, lambda L: [
        L.Dropout(0.5), L.Dropout(0.5, (None, 1, 4)), L.SpatialDropout1D(0.2), L.GaussianNoise(1.0),
        L.GaussianDropout(0.3), L.AlphaDropout(0.3),
    ]),
    *row("conv1d", (None, 4), lambda L: [
        L.Conv1D(3, 3, 2, "same"), L.Conv1D(4, 2, padding="causal", dilation_rate=3, groups=2),
        L.DepthwiseConv1D(3, 2, "same", 2), L.SeparableConv1D(3, 2, dilation_rate=2, depth_multiplier=2),
        L.Conv1DTranspose(2, 3, 2), L.Conv1DTranspose(2, 4, 3, "same"), L.Conv1DTranspose(2, 1, 3),
        L.MaxPooling1D(3, 2, "same"), L.AveragePooling1D(3, 2, "same"), L.GlobalMaxPooling1D(keepdims=True),
    ]),
    *row("conv2d!", IMAGE, lambda L: [
        L.Conv2D(3, (2, 3), (2, 1), "same", activation="relu"), L.Conv2D(6, 3, dilation_rate=2, groups=2),
        L.DepthwiseConv2D(3, 2, "same", 2), L.SeparableConv2D(3, 4, 2, "same", use_bias=False),
        L.Conv2DTranspose(2, 3, 2, "same"), L.Conv2DTranspose(2, (2, 5), (3, 2)),
        L.MaxPooling2D(), L.MaxPooling2D(3, (1, 2), "same"), L.AveragePooling2D(4, 3, "same"),
        L.GlobalAveragePooling2D(keepdims=True), L.GlobalMaxPooling2D(), L.SpatialDropout2D(0.1),
    ]),
    *row("output padding", IMAGE, lambda L: [
        L.Conv2DTranspose(2, 3, 2, "same", output_padding=1), L.Conv2DTranspose(2, 3, 3, "same", output_padding=(1, 2)),
        L.Conv2DTranspose(2, 3, 2, output_padding=1), L.Conv2DTranspose(2, 4, 2, "same", output_padding=1),
    ], ("keras.keras", "tf_keras.h5")),
    *row("conv3d", VOLUME, lambda L: [
        L.Conv3D(3, 2, (1, 2, 2), "same"), L.Conv3DTranspose(2, 3, 2, "same"), L.MaxPooling3D(2, padding="same"),
        L.AveragePooling3D((2, 3, 1)), L.GlobalAveragePooling3D(), L.GlobalMaxPooling3D(), L.SpatialDropout3D(0.1),
        L.UpSampling3D((1, 2, 3)), L.ZeroPadding3D(((1, 0), (0, 2), (1, 1))), L.Cropping3D((1, 0, 1)),
    ]),
    *row("channels first", IMAGE, lambda L: [
        L.Conv2D(3, 3, 2, "same", FIRST), L.DepthwiseConv2D(2, data_format=FIRST), L.Flatten(FIRST),
        L.MaxPooling2D(data_format=FIRST), L.GlobalAveragePooling2D(data_format=FIRST), L.BatchNormalization(1),
        L.UpSampling2D(2, FIRST, "bilinear"), L.ZeroPadding2D((1, 2), FIRST), L.Cropping2D(((1, 0), (0, 2)), FIRST),
    ], KERAS_3),
    *row("adaptive pools", IMAGE, lambda L: [
        L.AdaptiveAveragePooling2D((3, 3)), L.AdaptiveMaxPooling2D((4, 5)), L.AdaptiveAveragePooling2D(2, FIRST),
    ], KERAS_3),
    *row("reshaping", (None, 4), lambda L: [
        L.Reshape((-1, 2, 2)), L.Flatten(), L.Permute((2, 1)), L.UpSampling1D(3), L.ZeroPadding1D((2, 1)),
        L.Cropping1D((1, 0)), L.Cropping1D(2),
    ]),
    *row("vectors", (5,), lambda L: [L.RepeatVector(3), L.BatchNormalization(), L.Reshape((5, 1))]),
    *row("upsampling", (None, None, 2), lambda L: [
        L.UpSampling2D((2, 3), interpolation=method) for method in ("nearest", "bilinear", "bicubic", "lanczos3")
    ]),
    *row("normalization", IMAGE, lambda L: [
        L.BatchNormalization(), L.BatchNormalization(2, center=False), L.BatchNormalization(scale=False, epsilon=0.1),
        L.BatchNormalization(renorm=True), L.LayerNormalization(), L.LayerNormalization([1, 3]),
        L.LayerNormalization([2, 3], center=False), L.LayerNormalization(1, scale=False), L.GroupNormalization(2),
        L.GroupNormalization(-1, center=False), L.GroupNormalization(3, 1), L.UnitNormalization(),
        L.UnitNormalization([1, 2]), L.Normalization(), L.Normalization(axis=(1, 3), invert=True),
        L.Normalization(mean=[1, 2, 3, 4], variance=[1, 0, 4, 9]), L.Normalization(None, mean=2, variance=3),
    ]),
    *row("new in Keras 3", SEQUENCE, lambda L: [
        L.RMSNormalization(), L.RMSNormalization([1, 2]), L.LayerNormalization(rms_scaling=True), L.TernaryDense(3),
        L.TernaryDense(3, 0.2), L.Dense(3, lora_rank=2), L.Dense(3, activation=L.PReLU()),
        L.AdaptiveMaxPooling1D(4),
    ], ("keras.keras",)),
    *row("gone from Keras 3", SEQUENCE, lambda L: [
        L.ThresholdedReLU(0.3), L.LocallyConnected1D(3, 2, 2), L.BatchNormalization([1, 2]),
        L.experimental.SyncBatchNormalization(), L.LSTM(3, time_major=True, return_sequences=True),
    ], KERAS_2),
    *row("locally connected", IMAGE, lambda L: [L.LocallyConnected2D(2, (3, 2), (2, 3), activation="tanh")], KERAS_2),
    *row("Fourier features", (5,), lambda L: [L.experimental.RandomFourierFeatures(4, scale=2.0)], KERAS_2),
    *row("merging", [SEQUENCE, SEQUENCE], lambda L: [
        L.Add(), L.Subtract(), L.Multiply(), L.Average(), L.Maximum(), L.Minimum(), L.Concatenate(1), L.Dot(1),
        L.Dot(-1, normalize=True),
    ]),
    *row("merging ranks", [(3, 5, 4), (4,)], lambda L: [L.Add(), L.Multiply(), L.Dot((3, 1))]),
    *row("dot", [(4,), (3, 4, 2)], lambda L: [L.Dot((1, 2))]),
    *row("recurrent!", (None, 4), lambda L: [
        L.LSTM(3), L.LSTM(3, "relu", "hard_sigmoid", False, return_sequences=True, go_backwards=True),
        L.GRU(3, return_state=True, dropout=0.2), L.GRU(3, reset_after=False, return_sequences=True),
        L.SimpleRNN(3, go_backwards=True), L.Bidirectional(L.LSTM(2, return_state=True)),
    ], ("tf_keras.h5", "tf_keras.keras", *KERAS_3)),
    *row("wrapped cells", SEQUENCE, lambda L: [
        L.RNN([L.LSTMCell(3), L.GRUCell(2), L.LSTMCell(5)], return_sequences=True), L.RNN(L.SimpleRNNCell(2)),
        L.GRU(2, "softsign", use_bias=False, unroll=True), L.TimeDistributed(L.Dense(2)),
        *(L.Bidirectional(L.GRU(2, return_sequences=True), mode) for mode in ("sum", "mul", "ave", None)),
        L.Bidirectional(L.LSTM(2), backward_layer=L.GRU(3, go_backwards=True)),
    ]),
    *row("convolutional LSTM", VOLUME, lambda L: [
        L.ConvLSTM2D(2, 3, 2, "same", return_sequences=True), L.ConvLSTM2D(2, 2, dilation_rate=2, return_state=True),
        L.Bidirectional(L.ConvLSTM2D(2, 2, return_sequences=True)), L.TimeDistributed(L.Conv2D(2, 2)),
    ]),
    *row("convolutional LSTM in 1D", IMAGE, lambda L: [L.ConvLSTM1D(2, 3, go_backwards=True)]),
    *row("attention", [SEQUENCE, (5, 4), (5, 4)], lambda L: [
        L.Attention(), L.Attention(True), L.Attention(True, "concat"), L.AdditiveAttention(),
        L.AdditiveAttention(False),
    ]),
    *row("images", (None, None, 3), lambda L: [
        L.Rescaling(0.5, -1), L.Rescaling([1, 2, 3]), L.CenterCrop(4, 5), L.Resizing(4, 9, crop_to_aspect_ratio=True),
        *(L.Resizing(5, 11, method) for method in ("bilinear", "nearest", "bicubic", "lanczos5")),
        L.RandomFlip(), L.RandomRotation(0.1), L.RandomZoom(0.1), L.RandomTranslation(0.1, 0.1),
        L.RandomContrast(0.1), L.RandomBrightness(0.1),
    ], ("keras.keras", *KERAS_2)),
    *row("small images", (4, 6, 3), lambda L: [L.CenterCrop(5, 5)]),
    *row("images in Keras 2", (8, 7, 3), lambda L: [
        L.RandomCrop(4, 5), L.RandomHeight(0.1), L.RandomWidth(0.1),
        *(L.Resizing(5, 11, method) for method in ("area", "gaussian", "mitchellcubic")),
    ], KERAS_2),
    *row("images in Keras 3", (8, 12, 3), lambda L: [
        L.Resizing(3, 4, antialias=True), L.Resizing(3, 4, "bicubic", antialias=True), L.AutoContrast((0, 1)),
        L.Resizing(6, 6, pad_to_aspect_ratio=True, fill_value=2), L.Resizing(5, 4, data_format=FIRST),
        L.Pipeline([L.Rescaling(2), L.RandomFlip(), L.Normalization()]), L.AugMix(), L.CutMix(), L.MixUp(),
        L.RandAugment(), L.RandomColorDegeneration(0.1), L.RandomColorJitter(hue_factor=0.1),
        L.RandomElasticTransform(), L.RandomErasing(), L.RandomGaussianBlur(), L.RandomGrayscale(), L.RandomHue(0.1),
        L.RandomInvert(), L.RandomPerspective(), L.RandomPosterization(3), L.RandomSaturation(0.1), L.Mosaic(),
        L.RandomCrop(4, 4), L.RandomSharpness(0.1), L.RandomShear(0.1), L.Solarization(),
    ], ("keras.keras",)),
    *row("mel spectrogram", (200,), lambda L: [
        L.MelSpectrogram(64, 16, num_mel_bins=8), L.MelSpectrogram(50, 20, 31, "hamming", 8000, 6, power_to_db=False),
    ], KERAS_3),
    *row("STFT", (100, 2), lambda L: [
        *(L.STFTSpectrogram(mode, 16, 5) for mode in ("log", "magnitude", "psd", "real", "imag", "stft")),
        L.STFTSpectrogram("psd", 12, padding="same", expand_dims=True),
    ], KERAS_3),
    *row("buckets", (3,), lambda L: [
        L.Discretization([-1.0, 0.0, 0.5], output_mode=mode) for mode in ("int", "multi_hot", "count")
    ]),
]
# fmt: on


@pytest.mark.parametrize(("writer", "shapes", "make"), ROWS)
def test_layers(writer, shapes, make, tmp_path):
    keras = library(writer)
    inputs = [keras.Input(shape) for shape in shapes]
    argument = inputs if len(inputs) > 1 else inputs[0]
    results = [layer(argument) for layer in make(keras.layers)]
    outputs = [each for result in results for each in (result if isinstance(result, list | tuple) else [result])]
    check(keras.Model(argument, outputs), writer, tmp_path)


@pytest.mark.parametrize("writer", ["keras.h5", "tf_keras.h5"])
def test_every_activation(writer, tmp_path):
    keras = library(writer)
    x = keras.Input((6,))
    model = keras.Model(x, [keras.layers.Activation(name)(x) for name in activations_of(keras)])
    check(model, writer, tmp_path, [np.linspace(-7, 7, 30, dtype=np.float32).reshape(5, 6)])


@pytest.mark.parametrize("writer", ["keras.h5", "tf_keras.h5"])
def test_every_built_in_layer_has_a_rule(writer):
    layers = library(writer).layers
    built_in = {each.__name__ for _, each in inspect.getmembers(layers, inspect.isclass)}
    abstract = {"Layer", "Wrapper", "InputSpec", "AbstractRNNCell"}
    holding_code = {"Lambda", "JaxLayer", "FlaxLayer", "TorchModuleWrapper", "TFSMLayer", "DenseFeatures"}
    lacking = {"MaxNumBoundingBoxes", "ContrastLimitedAdaptiveHistogramEqualization"}
    assert built_in - set(supported_ops()) <= abstract | holding_code | lacking
