"""Conversions against gfloat, which shares no code with them, and the input generators."""

import math

import gfloat
import numpy as np
import pytest
from gfloat import formats
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import inputs, numerics, tolerance
from harness.core.tensors import content_digest
from harness.core.tolerance import differs

UE5M3 = gfloat.FormatInfo(
    "ue5m3",
    8,
    4,
    bias=15,
    is_signed=False,
    domain=gfloat.Domain.Finite,
    has_nz=False,
    num_high_nans=1,
    has_subnormals=True,
    is_twos_complement=False,
)
THEIRS = {
    "float32": formats.format_info_binary32,
    "float16": formats.format_info_binary16,
    "bfloat16": formats.format_info_bfloat16,
    "float8_e5m2": formats.format_info_ocp_e5m2,
    "float8_e4m3fn": formats.format_info_ocp_e4m3,
    "float8_e8m0fnu": formats.format_info_ocp_e8m0,
    "float8_e5m3fnu": UE5M3,
    "float6_e2m3fn": formats.format_info_ocp_e2m3,
    "float6_e3m2fn": formats.format_info_ocp_e3m2,
    "float4_e2m1fn": formats.format_info_ocp_e2m1,
}
MODES = {
    "nearest-even": gfloat.RoundMode.TiesToEven,
    "nearest-away": gfloat.RoundMode.TiesToAway,
    "toward-zero": gfloat.RoundMode.TowardZero,
    "up": gfloat.RoundMode.TowardPositive,
    "down": gfloat.RoundMode.TowardNegative,
}
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)


def same(a, b):
    return (math.isnan(a) and math.isnan(b)) or (a == b and math.copysign(1, a) == math.copysign(1, b))


@pytest.mark.parametrize("name", [each for each in THEIRS if each != "float32"])
def test_every_code_has_gfloats_value(name):
    expected = gfloat.decode_ndarray(THEIRS[name], np.arange(2 ** numerics.FORMATS[name].bits))
    assert all(map(same, numerics.widen(inputs.every(name)).tolist(), expected.tolist()))


@pytest.mark.parametrize("rounding", MODES)
@pytest.mark.parametrize("name", THEIRS)
def test_rounding_on_ties_and_seeded_values(name, rounding):
    form = numerics.FORMATS[name]
    spread = inputs.normal(300, "float64") * 2.0 ** inputs.integers(
        300, "int32", form.min_exponent - 12, 1 - form.min_exponent + 4
    )
    values = np.concatenate([inputs.edges("float64", to=name), spread])
    if not form.signed:
        values = values[values >= max(form.min, 1e-300)]
    for overflow in ["clamp", "ieee"] if form.has_nan else ["clamp"]:
        ours = numerics.widen(numerics.convert(values, name, rounding=rounding, overflow=overflow))
        for value, got in zip(values.tolist(), ours.tolist(), strict=True):
            if 0 < abs(value) < 1e-300 or abs(value) == np.finfo(float).max:
                continue  # gfloat's own scaling underflows or overflows there.
            if rounding == "nearest-away" and abs(value) == math.nextafter(
                2.0 ** (form.min_exponent - form.mantissa - 1), 0
            ):
                continue  # gfloat adds a half to the number just below one, and that sum rounds up.
            assert same(got, gfloat.round_float(THEIRS[name], value, MODES[rounding], sat=overflow == "clamp")), (
                value,
                overflow,
            )


@seeded
@given(st.integers(2**54, 2**64 - 1), st.sampled_from(["float32", "bfloat16", "float64"]), st.integers(-1, 1))
def test_wide_integers_round_once(value, name, nudge):
    spare = value.bit_length() - numerics.FORMATS[name].mantissa - 1
    below = value >> spare << spare
    tie = below + (1 << spare - 1)
    goes_up = nudge > 0 or (nudge == 0 and below >> spare & 1)
    assert int(numerics.widen(numerics.convert(np.uint64([tie + nudge]), name))[0]) == below + (goes_up << spare)


@seeded
@given(
    st.integers(-(2**63), 2**63 - 1),
    st.sampled_from([each for each in numerics.FORMATS.values() if each.kind == "int"]),
)
def test_integers_keep_their_low_bits(value, form):
    assert int(numerics.widen(numerics.convert([value], form))[0]) == (value - form.min) % 2**form.bits + form.min


def test_overflow_policies_differ_where_they_should():
    values = [61439.0, 61440.0, math.inf]
    table = {
        each: numerics.widen(numerics.convert(values, "float8_e5m2", overflow=each)).tolist()
        for each in numerics.OVERFLOWS
    }
    assert table == {"ieee": [57344, math.inf, math.inf], "saturate": [57344, 57344, math.inf], "clamp": [57344] * 3}


def test_generators_leave_out_undefined_inputs():
    assert np.abs(numerics.widen(inputs.every("float16", to="int8"))).max() < 129
    assert {2.0**31, math.inf}.isdisjoint(inputs.edges("float32", to="int32").tolist())
    a, b = inputs.pairs("int8", op="divide")
    assert a.size == 256 * 255 - 1 and b.all()
    assert inputs.pairs("uint64", op="shift")[1].max() == 63
    assert {61440.0, float(np.nextafter(np.float32(61440), 0))} <= set(
        inputs.edges("float32", to="float8_e5m2").tolist()
    )


def test_random_inputs_have_fixed_bits():
    drawn = {
        "normal": inputs.normal(999, "bfloat16"),
        "uniform": inputs.uniform(999, "float64"),
        "whole": inputs.integers(999, "int8", -5, 5),
    }
    assert content_digest(drawn) == "e770fe20d0657fb8"
    assert abs(numerics.widen(drawn["normal"]).std() - 1) < 0.1 and set(drawn["whole"].tolist()) == set(range(-5, 6))


def test_no_tolerance_accepts_a_lost_infinity_or_a_nan():
    got, right = np.float16([65504, np.nan, 1.001, -0.0, np.nan]), np.float16([np.inf, 1, 1, 0, -np.nan])
    assert differs(got, right).tolist() == [True, True, True, True, False]
    assert differs(got, right, tolerance(ulps=9999, rel=9)).tolist() == [True, True, False, False, False]
