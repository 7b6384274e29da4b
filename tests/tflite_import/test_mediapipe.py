"""MediaPipe's custom operators. XNNPACK runs three of them, and the others are compared with their definitions."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers

from tests.tflite_import.files import Net, check, const, one_op, out, results

F = np.float32
SAME, VALID = 1, 2


@pytest.mark.parametrize(("padding", "kernel", "size"), [(SAME, 2, 6), (SAME, 4, 6), (VALID, 3, 7)])
def test_a_transposed_convolution_with_a_bias(padding, kernel, size, rng):
    inputs = [rng.random((1, 3, 3, 2), F), const(rng.random((4, kernel, kernel, 2), F)), const(rng.random(4, F))]
    options = struct.pack("<3i", padding, 2, 2)
    check(one_op("Convolution2DTransposeBias", inputs, [out(shape=(1, size, size, 4))], custom=options), xnnpack=True)


def test_unpooling_puts_each_maximum_back(rng):
    x = rng.random((2, 4, 6, 3), F)
    options = struct.pack("<10i", SAME, 3, 2, 3, 2, 0, 0, 0, 0, 0)
    net = Net()
    largest, places = net.op("MaxPoolingWithArgmax2D", [x], [F, F], custom=options)
    pooled, found, unpooled = results(
        net.returning(largest, places, net.op("MaxUnpooling2D", [largest, places], custom=options))
    )

    windows = x.reshape(2, 2, 2, 2, 3, 3).transpose(0, 1, 3, 5, 2, 4).reshape(2, 2, 2, 3, 6)
    np.testing.assert_array_equal(pooled, windows.max(4))
    np.testing.assert_array_equal(found, windows.argmax(4).astype(F) + F(0.1))
    np.testing.assert_array_equal(unpooled, np.where(x == pooled.repeat(2, 1).repeat(3, 2), x, 0))


def test_a_crop_levels_two_landmarks_and_is_undone():
    """A square that stands on a corner, in an image whose pixels hold their own centers."""
    corners = F([[[10, 4, 1], [16, 10, 2], [10, 16, 3], [4, 10, 4]]])
    centers = np.stack(np.meshgrid(np.arange(15), np.arange(20)), 2)[None].astype(F) + 0.5
    size = {"output_height": 2, "output_width": 4}
    options = {"subset_idxs": [0, 1, 2, 3], "left_rotation_idx": 0, "right_rotation_idx": 1, **size}
    options |= {"target_rotation_radians": 0.0, "scale_x": 1.0, "scale_y": 1.0}
    pixels = np.stack(np.meshgrid(np.arange(4), np.arange(2)), 2).reshape(1, 8, 2).astype(F) + 0.5

    net = Net()
    matrix = net.op("Landmarks2TransformMatrix", [corners], custom=flexbuffers.Dumps(options), version=2)
    cropped = net.op("TransformTensorBilinear", [centers, matrix], custom=flexbuffers.Dumps(size), version=2)
    ends = net.op("TransformLandmarks", [F([[[0, 0, 1], [4, 0, 2], [4, 2, 3], [0, 2, 4]]]), matrix], version=2)
    crop, square, sources = results(
        net.returning(cropped, ends, net.op("TransformLandmarks", [pixels, matrix], version=2))
    )

    np.testing.assert_allclose(square, corners, atol=1e-4)
    np.testing.assert_allclose(crop.reshape(1, 8, 2), sources, atol=1e-4)


def test_the_resampler_fades_to_zero_outside():
    points = F([[[[0.5, 0], [-0.5, 1]], [[1, 0.25], [2, 0]]]])
    (y,) = results(one_op("Resampler", [F([[[[1], [2]], [[3], [4]]]]), points]))
    np.testing.assert_allclose(y.ravel(), [1.5, 1.5, 2.5, 0], atol=1e-6)
