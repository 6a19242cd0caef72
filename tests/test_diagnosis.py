"""Each pattern is named, and random damage is not."""

import numpy as np
import pytest

from harness import inputs
from harness.core.tolerance import differs
from harness.explain.change import explanation_of
from harness.explain.difference import difference
from harness.explain.patterns import is_subnormal, pattern_of
from harness.numerics import codes, convert, from_codes, is_nan, widen

HALF, BYTES, UE5M3 = inputs.every("float16"), inputs.every("uint8"), inputs.every("ue5m3")
TIES = inputs.edges("float64", to="float16")


def found(source, got, right=None, reference=None):
    operands = list(source) if isinstance(source, tuple) else [source]
    right = convert(source, got.dtype) if right is None else right
    return difference(0, got, right, operands, mask=differs(got, right), right=right, reference=reference)


def widened(changed):
    with np.errstate(all="ignore"):
        return changed(convert(HALF, "float32")).astype(np.float32)


PAIRS = inputs.pairs("uint8")
PATTERNS = {
    "sign extension (unsigned read as signed)": [
        found(BYTES, BYTES.view(np.int8).astype(np.int32)),
        found(
            PAIRS,
            np.maximum(*(each.view(np.int8) for each in PAIRS)).view(np.uint8),
            np.maximum(*PAIRS),
            lambda x: np.maximum(*x),
        ),
    ],
    "zero extension (signed read as unsigned)": [found(BYTES.view(np.int8), BYTES.astype(np.uint16))],
    "saturated infinity": [
        found(HALF, convert(HALF, "float8_e5m2", overflow="clamp"), convert(HALF, "float8_e5m2", overflow="saturate"))
    ],
    "saturated overflow": [found(HALF, convert(HALF, "float8_e4m3fn", overflow="saturate"))],
    "lost top binade": [found(UE5M3, convert(UE5M3, "float32", via="float16"))],
    "truncation for rounding": [
        found(BYTES.astype(np.int32) * 7, convert(BYTES.astype(np.int32) * 7, "bfloat16", rounding="toward-zero"))
    ],
    "double rounding": [found(TIES, convert(TIES, "float16", via="float32"))],
    "flush to zero": [found(HALF, widened(lambda x: np.where(is_subnormal(HALF), x * 0, x)))],
    "bits copied instead of converted": [found(BYTES.view(np.int8), from_codes(BYTES, "float8_e5m2"))],
    "unwritten elements": [found(BYTES, np.where(BYTES > 252, 0xA5A5A5A5, BYTES.astype(np.uint32)))],
    "zero sign only": [found(HALF, widened(lambda x: x + 0))],
    "NaN payload only": [difference(0, np.where(is_nan(HALF), np.float16("nan"), HALF), HALF, [HALF], old=HALF)],
}


@pytest.mark.parametrize("name", PATTERNS)
def test_the_pattern_is_named(name):
    assert [pattern_of(each) for each in PATTERNS[name]] == [name] * len(PATTERNS[name])


@pytest.mark.parametrize(
    ("source", "dtype"), [(HALF, "float32"), (TIES, "float16"), (BYTES, "int32"), (HALF, "float8_e5m2")]
)
def test_random_damage_gets_no_name(source, dtype):
    random, right = np.random.default_rng(1), convert(source, dtype)
    for count in [1, 2, 5, 50] * 5:
        got = codes(right).copy()
        places = random.choice(np.flatnonzero(np.isfinite(widen(right)) & (widen(right) != 0)), count)
        got[places] ^= (1 << random.integers(0, 8 * got.itemsize, count)).astype(got.dtype)
        assert pattern_of(found(source, got.view(right.dtype))) is None


def test_an_output_that_is_still_poison_is_no_input():
    given, poison = np.arange(8, dtype=np.float32), np.full(32, 0xA5, np.uint8).view(np.float32)
    line = explanation_of(difference(0, given + 1, given, [given, poison], old=given)).lines[0]
    assert "input 0 (0x00000000) gives 1" in line


def test_a_line_has_range_example_bits_and_distance():
    explanation = explanation_of(PATTERNS["lost top binade"][0])
    assert explanation.headline == "7 of 256 elements of output 0: lost top binade"
    assert explanation.lines == [
        "7 inputs 65536 to 114688: input 65536 (0xf8) gives inf (0x7f800000), right 65536 (0x47800000); up to 939,524,096 ULP"
    ]
    assert sum(explanation.plot.counts) == 7 and not any(explanation.plot.counts[:-3])


def test_one_element_of_a_large_tensor_is_found():
    old = np.zeros((3000, 3000), np.float32)
    new = old.copy()
    new[2999, 17] = 1
    assert "element [2999, 17] gives" in explanation_of(difference(0, new, old, [], old=old)).lines[0]


MATRIX = np.random.default_rng(2).random((64, 96), np.float32)


def spoiled(index):
    got = MATRIX.copy()
    got[index] += 1
    return got


@pytest.mark.parametrize(
    ("got", "words"),
    [
        (spoiled(np.s_[8:16]), "in rows 8 to 15"),
        (spoiled(np.s_[:, 95]), "in column 95"),
        (spoiled(np.s_[32:, 16:32]), "in the tile of rows 32 to 63 and columns 16 to 31"),
        (spoiled(np.s_[1::2]), "in every 2nd row, from 1"),
        (spoiled(np.s_[:, np.arange(96) % 16 >= 12]), "in 4 of every 16 columns, from 12"),
        (spoiled(np.arange(64 * 96).reshape(64, 96) % 7 == 3), "in every 7th element, from 3"),
        (spoiled([3, 4, 40]), "in 3 rows: 3 4 40"),
        (MATRIX.T.reshape(64, 96), "transposed"),
        (np.roll(MATRIX, 2, 0), "shifted down by 2 rows"),
        (np.roll(MATRIX, -1, 1), "shifted left by 1 column"),
        *((spoiled(np.random.default_rng(3).random((64, 96)) < share), "") for share in (0.001, 0.02, 0.5, 0.9, 1)),
    ],
)
def test_a_matrix_has_its_pattern_named_and_a_map(got, words):
    explanation = explanation_of(difference(0, got, MATRIX, []))
    assert explanation.headline.partition(": ")[2] == words
    rows = [index for index, row in enumerate(explanation.plot.map) if row.strip("0")]
    assert explanation.plot.shape == [64, 96] and abs(rows[0] - np.argmax((got != MATRIX).any(1)) * 48 / 64) <= 1
