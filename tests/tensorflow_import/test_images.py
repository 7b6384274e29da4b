"""Resizing, sampling, colors and boxes, against TensorFlow."""

import numpy as np
import pytest

import graphport as gp
from tests.tensorflow_import.oracle import check, load, run, tf
from tests.tensorflow_import.sweep import sweep, with_gradients

raw = tf.raw_ops
MODES = [{}, {"align_corners": True}, {"half_pixel_centers": True}]


def image(dice, *dtypes):
    return dice.uniform(0, 9, dice.size(2), *dice.ints(1, 9, 2), dice.int(1, 3), dtype=dice.pick(*dtypes))


def boxes(dice, *shape):
    corners = dice.uniform(-0.1, 0.6, *shape, 2)
    return np.concatenate([corners, corners + dice.uniform(-0.1, 0.7, *shape, 2)], -1)


def resize(dice, name, *dtypes):
    x, mode = image(dice, *dtypes), dice.pick(*MODES)
    size = dice.pick(dice.ints(1, 14, 2), dice.ints(1, 14, 2), np.multiply(x.shape[1:3], dice.ints(1, 7, 2)).tolist())
    is_fed = dice.flag()

    def function(x, fed):
        return getattr(raw, name)(images=x, size=fed if is_fed else size, **mode)

    differentiable = x.dtype == np.float32 and x.size and name != "ResizeArea"
    return with_gradients(function) if differentiable else function, x, np.array(size, np.int32)


@sweep(4)
def test_nearest(dice):
    return resize(dice, "ResizeNearestNeighbor", "float32", "float32", "float32", "uint8", "int64", "float64")


@sweep(3)
def test_bilinear(dice):
    return resize(dice, "ResizeBilinear", "float32", "float32", "uint8", "float16", "float64")


@sweep(2)
def test_bicubic(dice):
    return resize(dice, "ResizeBicubic", "float32", "float32", "int32")


@sweep()
def test_area(dice):
    return resize(dice, "ResizeArea", "float32", "uint8")


@pytest.mark.parametrize("mode", MODES)
def test_nearest_rounds_as_tensorflow(mode):
    pairs = [(old, new) for old in range(1, 48) for new in range(1, 48, 2)]

    def function(x, size):
        return raw.ResizeNearestNeighbor(images=x, size=size, **mode)

    x = np.arange(48, dtype=np.float32).reshape(1, -1, 1, 1)
    session = gp.Session(load(function, x, np.array([1, 1], np.int32), shapes="dynamic"), threads=1)
    for old, new in pairs:
        size = np.array([new, 1], np.int32)
        (got,) = session.run({"x0": x[:, :old], "x1": size}).values()
        np.testing.assert_array_equal(got, function(x[:, :old], size))


def test_doubling_stays_one_resize():
    graph = check(
        lambda x: tf.image.resize(x, tf.shape(x)[1:3] * 2, "nearest"),
        np.arange(12, dtype=np.float32).reshape(1, 2, 3, 2),
    )
    assert "Resize" in {node.op_type for node in graph.nodes()}


@sweep(3)
def test_scale_and_translate(dice):
    kernels = "lanczos1 lanczos3 lanczos5 gaussian box triangle keyscubic mitchellcubic"
    given = {"kernel_type": dice.pick(*kernels.split()), "antialias": dice.flag(), "size": dice.ints(1, 12, 2)}
    x = image(dice, "float32")
    exact = (np.divide(given["size"], x.shape[1:3]).astype(np.float32), np.zeros(2, np.float32))
    scale, shift = dice.pick(exact, (dice.uniform(0.4, 2, 2), dice.uniform(-1, 1, 2)))
    return (
        with_gradients(lambda x, a, b: raw.ScaleAndTranslate(images=x, scale=a, translation=b, **given)),
        x,
        scale,
        shift,
    )


@sweep(2, tol=1e-3)
def test_crop_and_resize(dice):
    x, count = dice.normal(2, *dice.ints(2, 7, 2), 2, dtype=dice.pick("float32", "float32", "int32")), dice.size(4)
    given = {"method": dice.pick("bilinear", "nearest"), "extrapolation_value": 7.0, "crop_size": dice.ints(1, 5, 2)}
    regions = np.concatenate([boxes(dice, count), np.float32([[0, 0, 1, 1]] * bool(count)).reshape(-1, 4)])
    owners = dice.uniform(0, 2, len(regions), dtype="int32")
    return with_gradients(lambda x, b, n: raw.CropAndResize(image=x, boxes=b, box_ind=n, **given)), x, regions, owners


@sweep(2)
def test_projective_transform(dice):
    x = image(dice, "float32", "float32", "float64", "uint8")
    given = {"interpolation": dice.pick("NEAREST", "BILINEAR"), "output_shape": dice.ints(1, 8, 2), "fill_value": 3.0}
    given["fill_mode"] = dice.pick("CONSTANT", "NEAREST", "REFLECT", "WRAP")
    spread = dice.pick([1, 1, 9, 1, 1, 9, 0.02, 0.02], [0, 0, 5, 0, 0, 5, 0, 0])
    transforms = np.float32([1, 0, 0, 0, 1, 0, 0, 0] + dice.normal(dice.pick(1, len(x)), 8) * spread)
    transforms = dice.pick(transforms, np.round(transforms * 2) / 2)
    return lambda x, t: raw.ImageProjectiveTransformV3(images=x, transforms=t, **given), x, transforms


@sweep()
def test_color_spaces(dice):
    x = dice.uniform(dice.pick(0, -1), 1, dice.size(3), 6, 3, dtype=dice.pick("float32", "float64"))
    return lambda x: [raw.RGBToHSV(images=x), raw.HSVToRGB(images=x)], dice.pick(x, np.round(x * 2) / 2)


@sweep()
def test_adjustments(dice):
    x = dice.uniform(dice.pick(0, -1), dice.pick(1, 255), *dice.ints(1, 4, dice.int(2, 4)), 3)
    return (
        lambda x, delta, factor: [
            raw.AdjustHue(images=x, delta=delta) / 100,
            raw.AdjustSaturation(images=x, scale=factor),
            raw.AdjustContrastv2(images=x, contrast_factor=factor),
        ],
        dice.pick(x, np.round(x)),
        dice.uniform(-1, 1),
        dice.uniform(0, 3),
    )


@sweep(2)
def test_suppression(dice):
    count, pad = dice.size(14), dice.flag()
    scores = dice.uniform(-0.3, 1, count)
    regions, scores = dice.pick(
        (boxes(dice, count), scores), (np.round(boxes(dice, count) * 4), np.round(scores * 4) / 4)
    )

    def suppress(boxes, scores, limit, overlap, floor, sigma):
        given = {"boxes": boxes, "scores": scores, "max_output_size": limit}
        more = {**given, "iou_threshold": overlap, "score_threshold": floor}
        return [
            raw.NonMaxSuppression(**given, iou_threshold=0.3),
            raw.NonMaxSuppressionV2(**given, iou_threshold=overlap),
            raw.NonMaxSuppressionV3(**more),
            raw.NonMaxSuppressionV4(**more, pad_to_max_output_size=pad),
            *(raw.NonMaxSuppressionV5(**more, soft_nms_sigma=s, pad_to_max_output_size=pad) for s in (0.0, sigma)),
        ]

    limits = dice.pick(0, 0.25, 0.5, 1), dice.pick(-np.inf, 0, 0.25), dice.pick(0, 0.5)
    return suppress, regions, scores, np.int32(dice.size(12)), *np.float32(limits)


@sweep()
def test_suppression_by_overlaps(dice):
    count = dice.size(8)
    return (
        lambda overlaps, scores: tf.image.non_max_suppression_overlaps(overlaps, scores, 5, 0.6, 0.1),
        dice.uniform(0, 1, count, count),
        dice.uniform(0, 1, count),
    )


@sweep(2)
def test_combined_suppression(dice):
    batch, count, classes = dice.int(1, 2), dice.size(9), dice.int(1, 3)
    limits = dice.int(1, 5), dice.int(1, 12), dice.pick(0.2, 0.5), dice.pick(-np.inf, 0.3), dice.flag(), dice.flag()
    regions, scores = boxes(dice, batch, count, dice.pick(1, classes)), dice.uniform(-0.2, 1, batch, count, classes)
    return lambda boxes, scores: tf.image.combined_non_max_suppression(boxes, scores, *limits), regions, scores


@sweep(2)
def test_drawing(dice):
    x = dice.normal(2, *dice.ints(1, 9, 2), dice.pick(1, 3, 4), dtype=dice.pick("float32", "float16"))
    return (
        lambda x, boxes, colors: [
            raw.DrawBoundingBoxes(images=x, boxes=boxes),
            raw.DrawBoundingBoxesV2(images=x, boxes=boxes, colors=colors),
        ],
        x,
        boxes(dice, 2, dice.size(12)) * 1.4 - 0.2,
        dice.normal(dice.size(3), 4),
    )


@pytest.mark.parametrize("objects", [[[0.1, 0.2, 0.4, 0.5], [0.6, 0.6, 0.9, 0.9]], []])
def test_sampled_boxes_match_in_distribution(objects):
    def sample(size, objects):
        return tf.image.sample_distorted_bounding_box(size, objects, 0, 0.5, (0.5, 2), (0.1, 0.8), 5, True)

    size, objects = np.int32([40, 60, 3]), np.float32(objects).reshape(1, -1, 4)
    graph, feeds = load(sample, size, objects), {"x0:0": size, "x1:0": objects}
    assert [x.shape for x in run(graph, feeds)[1]] == [(3,), (3,), (1, 1, 4)]
    session = gp.Session(graph, threads=1)
    ours, theirs = (
        np.array([np.concatenate([np.ravel(x) for x in draw()]) for _ in range(1500)])
        for draw in (lambda: session.run(feeds).values(), lambda: sample(size, objects))
    )
    assert (abs(ours.mean(0) - theirs.mean(0)) <= 0.2 * theirs.std(0)).all()
    np.testing.assert_allclose(ours.std(0), theirs.std(0), rtol=0.15)
