"""Tables, images and text, from `train` to `execute`."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import graphport as gp
from graphport.datasets.images import Images
from graphport.ir import Port
from tests.models import model, saved
from tests.training.helper import dense, encoder, samples

COLORS = {"blue": (10, 20, 230), "green": (10, 220, 30), "red": (240, 20, 30)}
WORDS = ["[PAD]", "[UNK]", "good", "bad", "film", "a", "very"]
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "vocab": {word: id for id, word in enumerate(WORDS)}, "unk_token": "[UNK]"},
}


def rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_table_with_named_labels(run):
    data, names = samples(70), np.array(["one", "two", "three"])
    lines = [
        f"{number},{','.join(map(str, x))},{name}"
        for number, (x, name) in enumerate(zip(data["x"], names[data["label"]]))
    ]
    Path("data.csv").write_text("\n".join(["id,a,b,c,d,kind", *lines]))
    saved(dense(), "model.onnx")
    options = "--target", "kind", "--columns", "d,c,b,a", "--epochs", 40, "--lr", 0.05
    assert "accuracy 100.0%" in run("train", "model.onnx", "tuned.onnx", "--data", "data.csv", *options).stdout
    run("execute", "tuned.onnx", "-i", "data.csv", "-o", "out.csv")
    assert [row["label"] for row in rows("out.csv")] == names[data["label"]].tolist()
    expected = gp.Session(gp.load("tuned.onnx")).run({"x": data["x"][:, ::-1]})["y"]
    found = [[row[f"y_{name}"] for name in sorted(names)] for row in rows("out.csv")]
    np.testing.assert_allclose(np.array(found, "f"), expected, atol=1e-5)


@pytest.mark.parametrize("batch", ["n", 4])
def test_a_folder_of_images_for_each_class(run, rng, batch):
    for name, color in COLORS.items():
        Path("pictures", name).mkdir(parents=True)
        Path("pictures", name, ".DS_Store").touch()
        for number in range(6):
            Image.new("RGB", (9 + number, 12), color).save(f"pictures/{name}/{number}.{'png' if number % 2 else 'JPG'}")
    text = f"g (float[{batch}, 3, 8, 8] x) => (float[{batch}, 6, 6, 6] y) {{ a = Conv(x, w) y = Tanh(a) }}"
    saved(model(text, w=rng.normal(0, 0.1, (6, 3, 3, 3)).astype("f")), "model.onnx")
    options = "--new-head", 3, "--trainable", "head/*", "--normalize", "imagenet", "--lr", 0.1, "--epochs", 20
    result = run("train", "model.onnx", "tuned.onnx", "--data", "pictures", "--validation-split", 0.33, *options)
    assert "21 parameters" in result.stderr and result.stdout.splitlines()[19].endswith("validation accuracy 100.0%")
    run("execute", "tuned.onnx", "-i", "pictures", "-o", "out.csv")
    assert [row["label"] for row in rows("out.csv")] == [Path(row["file"]).parent.name for row in rows("out.csv")]
    assert run("execute", "tuned.onnx", "-i", "x=pictures/red/0.JPG").stdout.endswith("['red']\n")
    run("convert", "tuned.onnx", "small.onnx", "--quantize", "static", "--calibration", "pictures")
    assert run("execute", "small.onnx", "-i", "pictures/red/0.JPG").stdout.endswith("['red']\n")
    Path("pictures/red/0.JPG").write_text("no picture")
    assert "0.JPG" in run("execute", "tuned.onnx", "-i", "pictures", status=1).stderr


def test_text_with_a_tokenizer(run):
    Path("tokenizer.json").write_text(json.dumps(TOKENIZER))
    reviews = [
        f'"a {"very " * count}{word}, film",{stars}' for count in range(20) for word, stars in (("good", 5), ("bad", 1))
    ]
    Path("data.csv").write_text("\n".join(["review,label", *reviews]))
    gp.save(encoder(), "model.onnx")
    usual = "train", "model.onnx", "tuned.onnx", "--data", "data.csv", "--new-head", 2
    assert "--tokenizer" in run(*usual, status=1).stderr
    run(*usual, "--tokenizer", "tokenizer.json", "--epochs", 25, "--lr", 0.03)
    run("execute", "tuned.onnx", "-i", "data.csv", "-o", "out.csv")
    assert [row["label"] for row in rows("out.csv")] == ["5", "1"] * 20
    run("execute", "tuned.onnx", "-i", "text=a bad film", "-o", "one.npy")
    feeds = {"input_ids": [[5, 3, 4]], "attention_mask": [[1, 1, 1]]}
    np.testing.assert_allclose(np.load("one.npy"), gp.Session(gp.load("tuned.onnx")).run(feeds)["logits"], 1e-5)


PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 4, 3) * 10


@pytest.mark.parametrize(
    ("shape", "normalize", "expected"),
    [
        (("n", 2, 4, 3), None, PIXELS),
        (("n", 3, 2, 4), "unit", PIXELS.transpose(2, 0, 1) / 255),
        (("n", 2, 4, 3), "imagenet", (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        (("n", 2, 4, 3), "0.5,0.5", PIXELS / 127.5 - 1),
        (("n", 2, 4, 3), "127.5,127.5", PIXELS / 127.5 - 1),
        (("n", 2, 4), None, np.rint(PIXELS @ [0.299, 0.587, 0.114])),
    ],
)
def test_an_image_is_laid_out_and_scaled_for_its_input(tmp_path, shape, normalize, expected):
    exif = Image.Exif()
    exif[0x0112] = 6  # a camera that was held upright
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "a.png", exif=exif)
    found = Images([tmp_path / "a.png"], Port("x", np.dtype("f"), shape), None, normalize).load()
    np.testing.assert_allclose(found[0], expected, atol=1e-6)


def test_an_image_of_16_bits_keeps_its_shades(tmp_path):
    Image.fromarray(np.uint16([[0, 25700, 65535]])).save(tmp_path / "a.png")
    found = Images([tmp_path / "a.png"], Port("x", np.dtype("uint8"), (1, 1, 3)), None, None).load()
    assert found.tolist() == [[[0, 100, 255]]]
