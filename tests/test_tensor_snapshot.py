"""Ordinary tests with the tensor_snapshot fixture, in a project that has no cases."""

import numpy as np
import pytest
import safetensors.numpy

from harness import inputs, numerics
from harness.core import tensors

TESTS = """
import numpy as np, pytest, torch

SCALE = 1

def test_forms(tensor_snapshot):
    base = torch.arange(6.0).reshape(2, 3)
    assert base.T * SCALE == tensor_snapshot
    assert np.arange(4) == tensor_snapshot
    assert {"fp8": base.to(torch.float8_e5m2), "more": (base.bfloat16(), base.to_sparse(), 2.5)} == tensor_snapshot("named", per_arch=True)
    assert tensor_snapshot == torch.complex(base, base * SCALE).conj()

@pytest.mark.parametrize("op", ["a<b", "a>b", "A>b"])
def test_ids(tensor_snapshot, op):
    assert np.frombuffer(op.encode(), np.uint8) == tensor_snapshot

def test_fails_later(tensor_snapshot):
    assert np.ones(2) * SCALE == tensor_snapshot
    assert SCALE == 1
"""


def test_record_check_and_explain(empty):
    empty.write("pytest.ini", "[pytest]\n")
    empty.write("tests/test_model.py", TESTS)
    assert "5 failed" in empty.run("pytest").text and empty.stored() == {}
    assert "8 snapshots generated" in empty.run("pytest", "--snapshot-update").text
    assert empty.run("pytest").status == 0
    before = empty.stored()
    empty.edit("tests/test_model.py", "SCALE = 1", "SCALE = -1.0")
    text = empty.run("pytest").text
    assert "6 of 6 elements of result" in text and "element [0, 0] gives -0 (0x80000000), old 0 (0x00000000)" in text, (
        text
    )
    empty.run("pytest", "--snapshot-update", "-k", "later")
    assert empty.stored() == before
    empty.start().commit()
    empty.run("pytest", "--snapshot-update", "-k", "forms")
    assert "6 of 6 elements of result" in empty.golden("diff").text


def test_the_plugin_imports_nothing_in_a_project_without_cases(empty):
    empty.write(
        "test_plain.py",
        "import sys\ndef test_plain():\n    assert [name for name in sys.modules if name.startswith(('harness', 'numpy'))] == []",
    )
    run = empty.run("pytest")
    assert run.status == 0 and "kernel-golden:" not in run.text, run


@pytest.mark.parametrize("dtype", numerics.FORMATS)
@pytest.mark.parametrize("shape", [(), (0,), (3, 2), (70, 90)])
def test_files_round_trip_and_open_in_any_reader(tmp_path, dtype, shape):
    arrays = {"out0": inputs.integers(shape, dtype, 0, 1).T}
    (path := tmp_path / "file").write_bytes(tensors.encode(arrays))
    loaded = tensors.read(path, tensors.content_digest(arrays))["out0"]
    assert (loaded.dtype, loaded.shape, loaded.tobytes()) == (
        arrays["out0"].dtype,
        arrays["out0"].shape,
        arrays["out0"].tobytes(),
    )
    plain = safetensors.numpy.load_file(path)["out0"]
    assert plain.tobytes() == loaded.tobytes() or loaded.nbytes > 1024


def test_a_regular_tensor_packs_small():
    assert len(tensors.encode({"out0": numerics.convert(inputs.every("float16"), np.dtype("f4"))})) < 1024
