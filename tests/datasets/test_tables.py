"""A table gives the same inputs however a spreadsheet or a person saved it, or a message that names the cause."""

import csv
import io

import numpy as np
import pytest

import graphport as gp
from graphport.datasets.reader import Preparation, Reader
from graphport.ir import Port

CLEAN = "width,weight,label\n0.5,1200.25,cat\n-3,7,big dog\n"
PORT = Port("x", np.dtype("float32"), ("n", 2))


def read(tmp_path, text, ports=(PORT,), target="label", has_labels=True, **preparation):
    path = tmp_path / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return Reader(ports, Preparation(**preparation), target, has_labels=has_labels).read(path)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("\n", ",,\n,,,,\n"),
        CLEAN.replace("label", "Label").replace("-", "\N{MINUS SIGN}"),
        "width,remark,weight,label\n0.5,seen twice,1200.25,cat\n-3,,7,big dog\n",
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Pets of 2024,,\nExported,today,\n\n" + CLEAN,
        'width,weight,label\n"0.5","1,200.25","cat"\n-3,7,"big dog"\n',
        "width;weight;label\n5E-1;1.200,25;cat\nwidth;weight;label\n-3;7;big dog\n",
        ",label,width,weight\n0,cat,0.5,1 200.25\n1,big dog,-3,7\n",
    ],
)
def test_a_table_as_it_is_really_saved(tmp_path, text):
    columns = read(tmp_path, text)
    assert columns["x"].tolist() == [[0.5, 1200.25], [-3, 7]]
    assert columns["label"].tolist() == ["cat", "big dog"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("a,b,label\n", "no rows"),
        (CLEAN.replace("7", ""), "Line 3, column 'weight' is empty"),
        (CLEAN.replace("7", "7 kg"), "Line 3, column 'weight': '7 kg' is not a plain number"),
        (CLEAN.replace("0.5", "0,5"), "Line 2 has 4 cells, and the header 3"),
        (CLEAN.replace("cat", '"cat'), "Line 2 is not valid CSV"),
        (CLEAN.replace("label", "kind"), "no column 'label'; the table has 'width', 'weight', 'kind'"),
        (CLEAN.replace("weight", "width"), "Several columns are called 'width'"),
        ("a;b;label\n1.234;2;cat\n", "'1.234' may have decimals or thousands"),
        ("a;b;label\n1,5;2.5;cat\n", "another decimal mark"),
        ("id,a,b,label\n1,2,3,cat\n", "3 columns 'id', 'a', 'b' do not fit x: float32"),
        (CLEAN.replace("cat", "chèvre").encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(tmp_path, text, message):
    with pytest.raises(gp.InvalidInput, match=message):
        read(tmp_path, text)


def test_columns_feed_the_inputs_that_they_are_named_after(tmp_path):
    ports = Port("city", np.dtype(object), ("n", 1)), Port("id:0", np.dtype("int64"), ("n",)), PORT
    columns = read(tmp_path, "a,id,b,city,y,z\n1,9007199254740993,2,007,3,4\n", ports, "y,z", has_labels=False)
    expected = {"city": [["007"]], "id:0": [9007199254740993], "x": [[1, 2]], "y,z": [[3, 4]]}
    assert {name: column.tolist() for name, column in columns.items()} == expected


def test_a_table_with_no_header_loses_no_row(tmp_path):
    assert read(tmp_path, "1,2\n3,4\n", target=None)["x"].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_any_text_that_a_csv_writer_quotes_comes_back(tmp_path, rng, delimiter):
    texts = ["a" + "".join(rng.choice(list('ab ,;"\n\té|'), 9)) + "z" for _ in range(40)]
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows([("text", "label"), *zip(texts, "xy" * 20)])
    assert read(tmp_path, file.getvalue(), [Port("s", np.dtype(object), ("n",))])["s"].tolist() == texts
