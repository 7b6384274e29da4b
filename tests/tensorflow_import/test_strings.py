"""Strings, regular expressions and hashes, against TensorFlow."""

import re
import string

import numpy as np
import pytest

import graphport as gp
from tests.tensorflow_import.oracle import check, load, tf
from tests.tensorflow_import.sweep import Dice, sweep

raw = tf.raw_ops
PIECES = ["a", "b", "ab", "A", "7", " ", " ", "\t", "\n", ",", ".", "-", "<br />", "é", "ß", "中", "😀", "\0"]
DYNAMIC = {"shapes": ["dynamic"]}


def texts(dice, rank=None, most=8):
    return dice.strings(PIECES, most, *(dice.size(4) for _ in range(dice.int(0, 2) if rank is None else rank)))


@sweep()
def test_join(dice):
    x, separator = texts(dice, 3, 2), dice.pick("", ", ")
    axes, keep = dice.rng.permutation([0, -1, 1])[: dice.int(0, 3)].astype(np.int32), dice.flag()
    ids = dice.uniform(0, 3, *x.shape[: dice.int(1, 2)], dtype="int32")
    return (
        lambda x, ids: [
            tf.strings.join([x, "é", x], separator),
            raw.ReduceJoin(inputs=x, reduction_indices=axes, keep_dims=keep, separator=separator),
            raw.UnsortedSegmentJoin(inputs=x, segment_ids=ids, num_segments=4, separator=separator),
        ],
        x,
        ids,
    )


@sweep(2)
def test_split(dice):
    separator, most, skip = dice.pick(" ", ",", "ab", "é", "  "), dice.pick(-1, 0, 1, 2), dice.flag()
    return lambda x: [
        raw.StringSplitV2(input=x, sep=separator, maxsplit=most),
        raw.StringSplitV2(input=x, sep="", maxsplit=most),
        raw.StringSplit(input=x, delimiter=", a", skip_empty=skip),
    ], texts(dice, 1, 12)


def test_split_into_bytes():
    check(lambda x: raw.StringSplit(input=x, delimiter=""), ["a b", "", " c "], **DYNAMIC)


@sweep(2, **DYNAMIC)
def test_ngrams(dice):
    splits = np.cumsum([0, *dice.ints(0, 4, dice.size(4))]).astype(dice.pick("int32", "int64"))
    given = {"ngram_widths": dice.ints(1, 5, dice.int(1, 3)), "separator": dice.pick("", "|"), "left_pad": "<"}
    given |= {"right_pad": ">", "pad_width": dice.pick(-1, 0, 0, 1, 2), "preserve_short_sequences": dice.flag()}
    return (
        lambda x, splits: raw.StringNGrams(data=x, data_splits=splits, **given),
        dice.strings("abc", 2, splits[-1]),
        splits,
    )


@sweep(**DYNAMIC)
def test_length_and_strip(dice):
    return lambda x: [tf.strings.length(x), tf.strings.length(x, unit="UTF8_CHAR"), tf.strings.strip(x)], texts(dice)


@sweep(**DYNAMIC)
def test_substring(dice):
    unit, shape = dice.pick("BYTE", "UTF8_CHAR"), dice.pick((), (3,), (2, 3), (2, 1))
    x = dice.strings(PIECES[: -5 if unit == "BYTE" else None], 9, 2, 3)
    start, size = dice.uniform(-2.9, 3, *shape, dtype="int32"), dice.uniform(-1.9, 6, *shape, dtype="int32")
    return lambda x, start, size: tf.strings.substr(x, start, size, unit=unit), x, start, size


@sweep(**DYNAMIC)
def test_case(dice):
    x = dice.strings(["a", "Z", " ", "Σ", "Σ", "σ", "İ", "ß", "É", "ǅ", "'", "\u0301", "1", "𐐀"], 6, dice.size(9))
    return lambda x: [f(x, encoding) for f in (tf.strings.lower, tf.strings.upper) for encoding in ("", "utf-8")], x


@sweep(**DYNAMIC)
def test_code_points(dice):
    given = {"errors": dice.pick("replace", "ignore"), "replace_control_characters": dice.flag()}
    points = np.int32([0x41, 0xE9, 0x4E2D, 0x1F600, 0xD800, -1, 0x110000, 0xFFFE, 0xFDD0, 0x10FFFF, 0])
    return (
        lambda x, points: [
            raw.UnicodeDecodeWithOffsets(input=x, input_encoding="UTF-8", **given),
            raw.UnicodeDecode(input=tf.strings.substr(x + "中é", 1, 4), input_encoding="UTF-8", **given),
            raw.UnicodeEncode(
                input_values=points, input_splits=[0, 3, 3, 11], output_encoding="UTF-8", errors=given["errors"]
            ),
        ],
        texts(dice),
        dice.rng.permutation(points),
    )


def test_to_number():
    floats, ints = ["1.5", " -2e3 ", "nan", "-inf", ".25", "1e-3"], ["12", " -7", "+3", "007", "2147483647"]
    kinds = {0: (tf.float32, tf.float64), 1: (tf.int32, tf.int64)}
    check(lambda *xs: [tf.strings.to_number(xs[k], kind) for k in kinds for kind in kinds[k]], floats, ints, **DYNAMIC)


@sweep(2, **DYNAMIC)
def test_integers_as_strings(dice):
    dtype = dice.pick("int8", "int32", "int64", "uint8", "uint64", "bool", "object")
    given = dice.pick({}, {"width": dice.int(1, 6), "fill": dice.pick("", " ", "0", "+", "-")})
    x = np.array([0, 7, -7, 123, -128, 54321, -(2**63)]).astype(dtype) if dtype != "object" else texts(dice, 1, 2)
    return lambda x: raw.AsString(input=x, **given), x


@sweep(**DYNAMIC)
def test_fixed_point_strings(dice):
    given = {
        "precision": dice.pick(-1, 0, 2, 12),
        **dice.pick({}, {"width": 12, "fill": dice.pick("", "0", "-", "+", " ")}),
    }
    x = [
        0,
        -0.0,
        0.5,
        2.5,
        0.125,
        9.9999999,
        -1e-9,
        np.inf,
        -np.inf,
        np.nan,
        3.4e38,
        *dice.normal(30) * 10.0 ** np.arange(-8, 22),
    ]
    return lambda x: raw.AsString(input=x, **given), np.float32(x)


@sweep(export=False, **DYNAMIC)
def test_other_floats_as_strings(dice):
    given = {"precision": dice.pick(-1, 0, 3), **dice.pick({}, {}, {"scientific": True}, {"shortest": True})}
    given |= dice.pick({}, {"width": 12, "fill": dice.pick("", "0", "-", "+")})
    x = np.array([0, -0.0, 0.5, 2.5, -1 / 3, 1e-7, 12345.678, 1e20, np.inf, -np.inf, np.nan])
    return lambda x: raw.AsString(input=x, **given), x.astype(dice.pick("float32", "float64"))


def test_every_length_hashes_as_tensorflow():
    dice = Dice(0)
    x = ["".join(dice.pick(*"abc xyz~") for _ in range(length)) + tail for length in range(200) for tail in ("", "é")]
    check(
        lambda x: [
            tf.strings.to_hash_bucket_fast(x, 2**63 - 1),
            tf.strings.to_hash_bucket_strong(x, 2**62 + 1, [133, 2**63 - 5]),
            tf.strings.to_hash_bucket(x, 10**15),
        ],
        np.reshape(x, (-1, 4)),
        **DYNAMIC,
    )


@sweep(**DYNAMIC)
def test_hash_of_any_shape(dice):
    return lambda x: tf.strings.to_hash_bucket_fast(x, 1000), texts(dice)


@sweep(**DYNAMIC)
def test_crosses(dice):
    buckets, kind = dice.pick(0, 100), dice.pick("sparse", "ragged")
    lengths = np.array(dice.ints(0, 3, 3))

    def cross(words, lengths, numbers):
        ragged = tf.RaggedTensor.from_row_lengths(words, lengths, validate=False)
        if kind == "sparse":
            inputs = [numbers, ragged.to_sparse()]
            results = [tf.sparse.cross(inputs, separator="|"), tf.sparse.cross_hashed(inputs, buckets)]
        else:
            results = [tf.ragged.cross([numbers, ragged]), tf.ragged.cross_hashed([numbers, ragged], buckets)]
        return tf.nest.flatten(results, expand_composites=True)

    return cross, dice.strings(PIECES, 3, lengths.sum()), lengths, dice.normal(3, 2, dtype="int64")


REPLACEMENTS = [
    (f"[{re.escape(string.punctuation)}]", ""),
    ("[a-b,]", "__"),
    ("<br />", " "),
    (r"\.", ""),
    (r"[^ a-z.?!,¿]", ""),
    (r"([.?!,¿])", r" \1 "),
    (r"\s+", " "),
    (r"^\s+|\s+$", ""),
    (r"<[^>]*>", r"[\0\\]"),
    (r"(?i)\b(a|ab)\b", "X"),
    (r"a*", "-"),
    (r"", "|"),
    (r"(a|ab)(b*?)(.)?", r"\3\2\1"),
    (r"(?:(a)|(b))+", r"<\1\2>"),
    (r"(?m)^.|(?s:.)$", "#"),
    (r"\p{L}{2,3}|[[:digit:]]\B", r"(\0)"),
    (r"(?U)(?P<first>\w+)\Q.\E*|(a+b)*,", r"\1\2"),
]


@pytest.mark.parametrize(("pattern", "rewrite"), REPLACEMENTS)
def test_replace(pattern, rewrite):
    x = Dice(len(pattern)).strings(PIECES, 12, 20, 3)
    check(lambda x: tf.strings.regex_replace(x, pattern, rewrite), x, **DYNAMIC)


@sweep(2, **DYNAMIC)
def test_replace_in_any_shape(dice):
    given, everywhere = dice.pick(*REPLACEMENTS), dice.flag()
    return lambda x: tf.strings.regex_replace(x, *given, everywhere), texts(dice)


def random_pattern(dice, depth):
    def item():
        if depth and dice.flag():
            return f"({dice.pick('', '?:')}{dice.pick(*'ab.')}{random_pattern(dice, depth - 1)})" + repetition()
        return dice.pick(dice.pick("^", "$", r"\b"), *[dice.pick("a", "b", ".", "[ab]", r"\s", "é") + repetition()] * 6)

    def repetition():
        return dice.pick("", "", "", "*", "+", "?", "*?", "+?", "??", "{2}", "{1,2}", "{2,}")

    return "".join(item() for _ in range(dice.int(1, 3)))


@sweep(**DYNAMIC)
def test_replace_by_random_patterns(dice):
    pattern, everywhere = f"({random_pattern(dice, 2)})|{random_pattern(dice, 1)}", dice.pick(True, True, False)
    return lambda x: tf.strings.regex_replace(x, pattern, r"<\0:\1>", everywhere), dice.strings("aaabb é", 10, 60)


def test_nested_repetitions_are_traced_once():
    pattern = "(?:a" * 14 + ")*" * 14
    check(lambda x: tf.strings.regex_replace(x, pattern, "-"), ["baab", ""], export=False, **DYNAMIC)


def test_full_match():
    check(lambda x: tf.strings.regex_full_match(x, r"(?i)a.*|\d?"), [["Ab", ""], ["b", "a\n"]])


@pytest.mark.parametrize(
    ("pattern", "rewrite", "message"),
    [
        ("(a*)*", "", "can be empty"),
        ("a(?=b)", "", "cannot have"),
        ("(a", "", "closing parenthesis"),
        ("a", r"\1", "names a group"),
        ("((a{1000}){1000}){1000}", "", "too large"),
        ("(" * 99 + ")" * 99, "", "nests"),
    ],
)
def test_refused_patterns(pattern, rewrite, message):
    with pytest.raises(gp.GraphportError, match=message):
        load(lambda x: tf.strings.regex_replace(x, pattern, rewrite), ["a"])


@pytest.mark.parametrize("is_strong", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("buckets", [pytest.param(0, marks=pytest.mark.slow), 1000])
def test_salted_crosses(is_strong, buckets):
    def cross(words, numbers):
        numbers = tf.as_string(numbers) if is_strong else numbers
        sparse = [tf.sparse.from_dense(words), tf.sparse.from_dense(numbers)]
        return tf.raw_ops.SparseCrossHashed(
            indices=[x.indices for x in sparse],
            values=[x.values for x in sparse],
            shapes=[x.dense_shape for x in sparse],
            dense_inputs=[numbers[:, :1], words[:, 1:]],
            num_buckets=buckets,
            strong_hash=is_strong,
            salt=[137, -173],
        )

    words = np.array([["a", ""], ["né", "longer than eight"], ["", ""]])
    check(cross, words, np.array([[-1, 2**40 + 5], [0, 7], [3, 4]]), shapes=["dynamic"])
