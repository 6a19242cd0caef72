"""The approximate instructions against results recorded on an H100, and against the ISA's special cases."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from harness.numerics import Array, codes
from harness.ptx import approximate  # noqa: F401
from harness.ptx.errors import UnmodelledError
from harness.ptx.opcodes import Inexact, semantics_of, split

INF, NAN = np.inf, np.nan
RECORDED: dict[str, list[list[int]]] = defaultdict(list)
for line in (Path(__file__).parent / "data/approximations.txt").read_text().splitlines()[1:]:
    name, *patterns = line.split()
    RECORDED[name].append([int(each, 16) for each in patterns])


def call(form: str, *sources: Array | list[float]) -> Array | Inexact:
    op = split(form)
    result: Array | Inexact = semantics_of(op).function(op, *(np.asarray(each, op.type.dtype) for each in sources))
    return result


def exact(form: str, *sources: Array | list[float]) -> Array:
    result = call(form, *sources)
    if isinstance(result, Inexact):
        assert not result.mask.any()
        return result.values
    return result


def recorded(form: str) -> list[Array]:
    kind = split(form).type
    return [np.array(column, f"u{kind.bits // 8}").view(kind.dtype) for column in zip(*RECORDED[form], strict=True)]


@pytest.mark.parametrize("form", RECORDED)
def test_results_are_the_h100s(form: str) -> None:
    *sources, expected = recorded(form)
    assert codes(exact(form, *sources)).tolist() == codes(expected).tolist()


@pytest.mark.parametrize("form", [each for each in RECORDED if each.endswith("16")])
def test_each_lane_of_a_pair_is_computed_alone(form: str) -> None:
    source, expected = (np.stack([each, each[::-1]], axis=1) for each in recorded(form))
    assert codes(exact(f"{form}x2", source)).tolist() == codes(expected).tolist()


@pytest.mark.parametrize("ftz", ["", ".ftz"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("rcp", [-0.0, -INF, INF, 0.0, NAN]),
        ("rsqrt", [NAN, -INF, INF, 0.0, NAN]),
        ("sqrt", [NAN, -0.0, 0.0, INF, NAN]),
        ("ex2", [0.0, 1.0, 1.0, INF, NAN]),
        ("lg2", [NAN, -INF, -INF, INF, NAN]),
        ("sin", [NAN, -0.0, 0.0, NAN, NAN]),
        ("cos", [NAN, 1.0, 1.0, NAN, NAN]),
    ],
)
def test_special_values_follow_the_isa(name: str, ftz: str, expected: list[float]) -> None:
    result = exact(f"{name}.approx{ftz}.f32", [-INF, -0.0, 0.0, INF, NAN])
    assert codes(result).tolist() == np.where(np.isnan(expected), 0x7FFFFFFF, codes(np.array(expected, "f4"))).tolist()


@pytest.mark.parametrize(
    ("name", "source", "kept", "flushed"),
    [("rsqrt", 2.0**-140, 2.0**70, INF), ("sqrt", 2.0**-140, 2.0**-70, 0.0), ("ex2", -140.0, 2.0**-140, 0.0)],
)
def test_subnormals_are_kept_unless_ftz(name: str, source: float, kept: float, flushed: float) -> None:
    assert exact(f"{name}.approx.f32", [source]) == kept
    assert exact(f"{name}.approx.ftz.f32", [source]) == flushed


def test_only_full_division_survives_a_huge_divisor() -> None:
    assert exact("div.full.ftz.f32", [2.0**126], [2.0**127]) == 0.5
    assert exact("div.approx.ftz.f32", [2.0**126], [2.0**127]) == 0


def test_a_quotient_that_rounds_up_to_a_normal_number_is_inexact_under_ftz() -> None:
    result = call("div.approx.ftz.f32", [2.0**-125 - 2.0**-149, 2.0**-125, 2.0**-126], [2.0])
    assert isinstance(result, Inexact)
    assert result.mask.tolist() == [True, False, False]
    assert result.values[1:].tolist() == [2.0**-126, 0.0]


def test_the_refined_double_rsqrt_is_within_an_ulp() -> None:
    x = np.geomspace(1e-320, 1e300, 200)
    np.testing.assert_array_max_ulp(exact("rsqrt.approx.f64", x), 1 / np.sqrt(x), 1)
    np.testing.assert_array_equal(exact("rsqrt.approx.f64", [-1.0, -0.0, 0.0, INF]), [NAN, -INF, INF, 0.0])


@pytest.mark.parametrize("form", ["sin.f32", "tanh.f16", "ex2.approx.bf16", "rcp.approx.f64", "div.approx.full.f32"])
def test_forms_that_ptx_lacks_are_refused(form: str) -> None:
    with pytest.raises(UnmodelledError):
        call(form, *[[1.0]] * (2 if form.startswith("div") else 1))
