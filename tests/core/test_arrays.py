"""NumPy files and literals, as users really give them."""

import io
import zipfile

import numpy as np
import pytest

import graphport as gp
from graphport import arrays
from graphport.datasets.inputs import gather
from tests.models import model

X = np.arange(24, dtype="f").reshape(4, 6)


def read(spec, kind="float[n, m]"):
    graph = gp.load(model(f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}"))
    return arrays.loaded(gather([spec], graph)).get("x")


def written(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


NPY = written(lambda file: np.save(file, X))
NPZ = written(lambda file: np.savez(file, x=X))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "data"),
    [("x.npy", NPY), ("x.npz", NPZ), ("x.npz", written(lambda file: np.savez_compressed(file, x=X)))],
    ids=["npy", "npz", "compressed"],
)
def test_damage_is_refused_or_harmless(name, data, tmp_path, rng):
    """Only an archive has a checksum, so only there must what is read be what was written."""
    path, refused = tmp_path / name, 0
    for _ in range(600):
        damaged = bytearray(data[: rng.integers(len(data))] if rng.random() < 0.1 else data)
        for place in rng.integers(len(damaged), size=rng.integers(1, 4)) if damaged else ():
            damaged[place] = rng.choice([*b"(){},:'-09 \n", rng.integers(256)])
        path.write_bytes(damaged)
        try:
            found = arrays.loaded(arrays.in_file(path)) if name == "x.npz" else {"": arrays.Stored(path).load()}
        except gp.InvalidInput as error:
            refused += name in str(error)
        else:
            assert "x" not in found or np.array_equal(found["x"], X)
    assert refused > 200


def encrypted():
    data = bytearray(NPZ)
    data[data.rindex(b"PK\x01\x02") + 8] |= 1
    return bytes(data)


def of_text():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("x.npy", "1, 2, 3")
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "advice"),
    [
        ("x.npz", b"\x89PNG\r\n\x1a\n" + bytes(99), "a picture"),
        ("x.npy", b"1,2,3\n", "not a NumPy file"),
        ("x.npz", b"", "empty"),
        ("x.npz", NPY, "must end in .npy"),
        ("x.npy", NPZ, "must end in .npz"),
        ("x.npy", NPY.replace(b"}", b" "), "header is damaged"),
        ("x.npy", NPY.replace(b"(4, 6)", b"(-4,6)"), "header is damaged"),
        ("x.npy", NPY[:-1], "truncated"),
        ("x.npz", encrypted(), "encrypted"),
        ("x.npz", of_text(), "not a NumPy file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_message_says_what_the_file_is(name, data, advice, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(gp.InvalidInput, match=advice):
        read(str(tmp_path / name))


@pytest.mark.parametrize("text", ["~5 km away", "~", "[CLS] one two", "a=b", "x" * 5000, "x" * 5000 + " or y.npy?"])
def test_any_text_is_a_string(text):
    assert read(f"x={text}", "string[n]").tolist() == [text]


def test_a_list_of_strings_is_json():
    assert read('x=["a", "b c"]', "string[n]").tolist() == ["a", "b c"]
    for typo in '["a", "b"', "['a', 'b']":
        with pytest.raises(gp.InvalidInput, match=r"one.*two"):
            read(f"x={typo}", "string[n]")
