"""Sweeps need a GPU, so these judge results that are made from an H100's goldens."""

import numpy as np
import pytest

from harness.core import sweeps
from harness.core.blobs import Blobs
from harness.core.records import Outcome, Result
from harness.run import bundle
from harness.store.folder import store_at

TARGET = "tilelang-cuda:sm_90"


def judged(corpus, case, point, alter):
    keyword = ["-k", f"{case} and [{point}-"]
    corpus.golden("build", "--exhaustive", *keyword, "--backend=tilelang-cuda", "--arch=sm_90", "-o", "bundle")
    (task,) = bundle.read_bundle(corpus.root / "bundle")
    store = store_at(corpus.root / "snapshots").case(f"exhaustive/{case}")
    (bits,) = store.golden(TARGET, point).entry.files
    blobs = Blobs(corpus.root.parent / "blobs")
    outcome = Outcome("bits", bits=blobs.put_tensors(alter(store.outputs(point, bits))))
    result = Result(
        task.id, TARGET, task.stamp, task.inputs, task.toolchain, dict.fromkeys(task.variants, outcome), "ran"
    )
    bundle.write_results(corpus.root / "results", [result], blobs)
    (row,) = corpus.pytest("-m", "exhaustive", *keyword, "--golden-results=results", arch=None).rows.values()
    return row["verdict"], "\n".join([row["summary"], *row.get("details", ())])


@pytest.mark.slow
def test_one_wrong_input_in_four_billion_is_found_and_named(corpus):
    def one_off(stored):
        starts, values, lone = stored[sweeps.STARTS], stored["out0"], 0x3F800123
        at = np.searchsorted(starts, lone)
        return {
            sweeps.STARTS: np.insert(starts, at, [lone, lone + 1]),
            "out0": np.insert(values, at, [values[at], values[at - 1]]),
        }

    assert judged(corpus, "every_float32_cast", "float16", dict)[0] == "pass"
    verdict, text = judged(corpus, "every_float32_cast", "float16", one_off)
    assert verdict == "wrong" and "1 of 4,294,967,296" in text and "0x3f800123" in text, text


@pytest.mark.slow
def test_a_step_of_the_reference_inside_a_run_is_found(corpus):
    def late_step(stored):
        starts = stored[sweeps.STARTS].copy()
        starts[np.searchsorted(starts, 0x3F800001)] += 5
        return stored | {sweeps.STARTS: starts}

    verdict, text = judged(corpus, "every_float32_cast", "float16", late_step)
    assert verdict == "wrong" and "5 of 4,294,967,296" in text, text


@pytest.mark.slow
def test_a_changed_digest_is_reported_as_a_range_of_inputs(corpus):
    def one_block(stored):
        digests = stored[sweeps.DIGESTS].copy()
        digests[0x3F800000 // sweeps.BLOCK] ^= 1
        return stored | {sweeps.DIGESTS: digests}

    verdict, text = judged(corpus, "every_float32_argument", "sqrt", one_block)
    assert verdict == "changed" and "1 of 1024 blocks differ: 1 (0x3f800000) to 1.4999999 (0x3fbfffff)" in text, text
