"""Models that start by decoding images, base64 or raw bytes."""

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

import graphport as gp
from tests.tensorflow_import.oracle import assert_close, load, tf
from tests.tensorflow_import.oracle import run as run_both
from tests.tensorflow_import.serving import in_order, in_tensorflow, served

ROWS, COLUMNS = np.mgrid[:21, :30]
PIXELS = np.dstack([ROWS * 9, COLUMNS * 7, 250 - ROWS * 4 - COLUMNS * 3, 255 - ROWS * 5]).astype(np.uint8)


def file(format, mode, **options):
    image = Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 300) if mode == "I;16" else Image.fromarray(PIXELS)
    image = image.convert("RGB").convert("P") if mode == "P" else image.convert(mode)
    with io.BytesIO() as buffer:
        image.save(buffer, format, **options)
        return buffer.getvalue()


JPEG = file("JPEG", "RGB", quality=95)
PNG = file("PNG", "RGB")
GIF = file("GIF", "P", save_all=True, append_images=[Image.fromarray(PIXELS[::-1, :, :3])])


def decoded(function, contents):
    contents = np.array(contents, object)
    (got,) = gp.Session(load(function, contents)).run({"x0:0": contents}).values()
    want = function(tf.constant(contents)).numpy()
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    return got.astype(float), want.astype(float)


@pytest.mark.parametrize("channels", [0, 1, 3, 4])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "transparent P", "small P", "RGB", "RGBA", "I;16"])
def test_png_is_exact(mode, channels):
    options = {"transparent P": {"transparency": 0}, "small P": {"bits": 4}}.get(mode, {})
    contents = file("PNG", mode.split()[-1], **options)
    np.testing.assert_array_equal(*decoded(lambda x: tf.io.decode_png(x, channels), contents))


@pytest.mark.parametrize(
    "function, contents",
    [
        (lambda x: tf.io.decode_png(x, 0, tf.uint16), PNG),
        (lambda x: tf.io.decode_png(x, 3, tf.uint16), file("PNG", "I;16")),
        (lambda x: tf.io.decode_image(x, 3, tf.float32, expand_animations=False), PNG),
        (lambda x: tf.io.decode_jpeg(x, 3), PNG),
        (tf.io.decode_bmp, file("BMP", "RGB")),
        (tf.io.decode_gif, GIF),
        (tf.io.decode_image, GIF),
        (lambda x: tf.io.decode_image(x, expand_animations=False), GIF),
        (tf.io.extract_jpeg_shape, JPEG),
        (tf.io.decode_jpeg, JPEG),
        (lambda x: tf.io.decode_image(x, expand_animations=False), JPEG),
        (lambda x: tf.io.decode_and_crop_jpeg(x, [2, 3, 10, 12]), JPEG),
        (tf.io.decode_jpeg, file("JPEG", "L")),
        (tf.io.decode_jpeg, file("JPEG", "RGB", subsampling=0)),
        (lambda x: tf.io.decode_jpeg(x, 3), file("JPEG", "L", progressive=True)),
        (lambda x: tf.io.decode_jpeg(x, 1), JPEG),
        (lambda x: tf.io.decode_jpeg(x, fancy_upscaling=False), JPEG),
        (lambda x: tf.io.decode_jpeg(x, dct_method="INTEGER_ACCURATE"), JPEG),
        (lambda x: tf.io.decode_jpeg(x, 1, dct_method="INTEGER_ACCURATE"), JPEG),
    ],
    ids=lambda value: "",
)
def test_other_exact_decodings(function, contents):
    np.testing.assert_allclose(*decoded(function, contents), atol=1e-6)


def noise_as_jpeg(shape, mode="RGB", **options):
    noise = np.random.default_rng(0).integers(0, 256, (*shape, len(mode)), np.uint8)
    with io.BytesIO() as buffer:
        Image.frombytes(mode, shape[::-1], noise.tobytes()).save(buffer, "JPEG", **options)
        return buffer.getvalue()


def resampled(contents, factors):
    """The same coefficients under other sampling factors for the luma, for those that Pillow does not write."""
    place = contents.index(b"\xff\xc0") + 11
    return contents[:place] + bytes([factors]) + contents[place + 1 :]


@pytest.mark.parametrize("dct_method", ["", "INTEGER_ACCURATE"])
@pytest.mark.parametrize("ratio", [1, 2, 4, 8])
def test_jpeg_is_exact_however_its_chroma_is_sampled(ratio, dct_method):
    def function(x):
        return tf.io.decode_jpeg(x, 3, ratio, dct_method=dct_method)

    shapes = [(8, 8), (9, 10), (21, 30), (32, 47)] + [(1, 1), (3, 4), (2, 5)] * (ratio == 1)
    files = [noise_as_jpeg(shape, subsampling=level) for shape in shapes for level in (0, 1, 2)]
    files.append(resampled(noise_as_jpeg((32, 32), subsampling=1), 0x12))
    files.append(resampled(noise_as_jpeg((32, 32), subsampling=2), 0x41))
    files.append(noise_as_jpeg((21, 30), progressive=True))
    files.append(noise_as_jpeg((21, 30), "CMYK"))
    session = gp.Session(load(function, b""))
    for number, contents in enumerate(files):
        (got,) = session.run({"x0:0": contents}).values()
        np.testing.assert_array_equal(got, function(contents), f"file {number}")


@pytest.mark.parametrize(
    "contents, message", [(b"hello", "not a JPEG, PNG"), (JPEG[:-60], "cannot be decoded")], ids=[1, 2]
)
def test_a_damaged_image_names_its_node(contents, message):
    with pytest.raises(gp.InvalidInput, match=f"decode_jpeg.*{message}"):
        gp.Session(load(tf.io.decode_jpeg, b"")).run({"x0:0": contents})


def pooled(image):
    return tf.image.resize(tf.image.convert_image_dtype(image, tf.float32), [4, 4])


def each(function):
    def model(files):
        images = tf.map_fn(lambda x: pooled(function(x)), files, fn_output_signature=tf.TensorSpec([4, 4, 3]))
        return {"y": tf.reduce_mean(images, [1, 2]) @ np.arange(6, dtype=np.float32).reshape(3, 2)}

    return model


def by_signature(contents):
    """As tf.image.decode_image was before it became one op."""
    return tf.cond(
        tf.io.is_jpeg(contents), lambda: tf.io.decode_jpeg(contents, 3), lambda: tf.io.decode_png(contents, 3)
    )


def with_shape(contents):
    image = tf.io.decode_image(contents, 3)
    image.set_shape([None, None, 3])
    return image


def from_records(records):
    x = tf.io.parse_example(records, {"image/encoded": tf.io.FixedLenFeature([], tf.string)})
    return each(lambda contents: tf.io.decode_png(contents, 3))(x["image/encoded"])


WEB_SAFE = [base64.urlsafe_b64encode(PNG), base64.urlsafe_b64encode(file("PNG", "L")).rstrip(b"=")]
MODELS = {
    "batch": (each(lambda x: tf.io.decode_image(x, 3, expand_animations=False)), [PNG, JPEG]),
    "one": (lambda x: {"y": tf.nn.softmax(pooled(tf.io.decode_jpeg(x, 3))[None])}, JPEG),
    "base64 inside": (each(lambda x: tf.io.decode_png(tf.io.decode_base64(x), 3)), WEB_SAFE),
    "base64 before": (lambda x: each(lambda x: tf.io.decode_png(x, 3))(tf.io.decode_base64(x)), WEB_SAFE),
    "set_shape": (each(with_shape), [PNG, file("BMP", "RGB")]),
    "by signature": (each(by_signature), [PNG, JPEG]),
}


@pytest.mark.parametrize("name", [k if k == "batch" else pytest.param(k, marks=pytest.mark.slow) for k in MODELS])
def test_a_served_model_runs_and_says_where_to_cut_it_for_onnx(name, tmp_path):
    function, files = MODELS[name]
    graph, expected = served(function, tmp_path, "files", files)
    want = list(expected.values())
    assert_close(in_order(gp.Session(graph).run({"files": files}), expected), want, tol=0.05)
    assert_close(in_order(in_tensorflow(graph, {"files": files}, tmp_path), expected), want)
    with pytest.raises(gp.NoOpNameFound, match="decode_") as refusal:
        gp.save(graph, tmp_path / "model.onnx")
    cut = re.search(r"--inputs (\S+) cuts it off", str(refusal.value))[1]
    (images,) = gp.Session(gp.load(tmp_path / "source", outputs=[cut])).run({"files": files}).values()
    for got in run_both(gp.load(tmp_path / "source", inputs=[cut]), {cut: images}):
        assert_close(got, want, tol=0.05)


@pytest.mark.slow
def test_images_inside_records(tmp_path):
    features = {"feature": {"image/encoded": {"bytes_list": {"value": [PNG]}}}}
    records = [tf.train.Example(features=features).SerializeToString()] * 2
    graph, expected = served(from_records, tmp_path, "examples", records)
    for feeds in ({"examples": records}, {"image/encoded": [PNG, PNG]}):
        assert_close(in_order(gp.Session(graph).run(feeds), expected), list(expected.values()))


def test_the_command_takes_an_image_file(tmp_path, run):
    _, expected = served(lambda x: {"y": tf.io.decode_png(x[0])}, tmp_path, "files", [PNG])
    (tmp_path / "cat.png").write_bytes(PNG)
    run("execute", "source", "-i", "cat.png", "-o", "y.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected["y"])


NUMBERS = np.random.default_rng(0).bytes(48)
BYTES = {
    "uint8": lambda x: tf.io.decode_raw(x, tf.uint8),
    "float16": lambda x: tf.io.decode_raw(x, tf.float16),
    "float32": lambda x: tf.io.decode_raw(x, tf.float32),
    "big int32": lambda x: tf.io.decode_raw(x, tf.int32, little_endian=False),
    "int64": lambda x: tf.io.decode_raw(x, tf.int64),
    "padded": lambda x: tf.io.decode_raw(x, tf.int16, fixed_length=20),
    "cut": lambda x: tf.io.decode_raw(x, tf.int16, fixed_length=6),
    "hashed": lambda x: tf.strings.to_hash_bucket_fast(x, 1000),
}


@pytest.mark.parametrize("name", [k if k == "float32" else pytest.param(k, marks=pytest.mark.slow) for k in BYTES])
def test_raw_numbers_in_base64_convert_to_onnx(name):
    def function(x):
        return BYTES[name](tf.io.decode_base64(x))

    texts = np.array([[base64.urlsafe_b64encode(NUMBERS[k : k + 16])] for k in (0, 16, 32)], object)
    texts[1, 0] = texts[1, 0].rstrip(b"=")
    for got in run_both(load(function, texts, shapes="dynamic"), {"x0:0": texts}):
        np.testing.assert_array_equal(got[0], function(texts).numpy())


@pytest.mark.parametrize("texts", [["AAAAAA", "AAAAAAAAAAA"], ["AAAA"], ["AA+AAA"], ["AAAAA"]])
def test_bytes_that_tensorflow_rejects(texts):
    graph = load(lambda x: tf.io.decode_raw(tf.io.decode_base64(x), tf.int32), texts)
    for each in (graph, gp.lower(graph)):
        with pytest.raises(gp.InvalidInput, match="rejects these inputs"):
            gp.Session(each).run({"x0:0": texts})
