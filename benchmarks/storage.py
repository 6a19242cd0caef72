"""Many goldens, one huge golden, and many skipped cells."""

from scratch import Scratch, report

TEST = """
import os
import numpy as np, pytest
from syrupy.extensions.single_file import SingleFileSnapshotExtension

@pytest.mark.parametrize("seed", range({count}))
def test_tensor({fixture}, seed):
    result = np.random.default_rng(seed).random({size}, np.float32)
    result[-7] += int(os.environ.get("CHANGE", 0))
    assert {comparison}
"""
OURS = {"fixture": "tensor_snapshot", "comparison": "result == tensor_snapshot"}
STOCK = {
    "fixture": "snapshot",
    "comparison": "result.tobytes() == snapshot(extension_class=SingleFileSnapshotExtension)",
}


def recorded(folder, **sizes):
    ours, stock = (
        Scratch(folder / name, {"test_it.py": TEST.format(**sizes, **form)})
        for name, form in (("ours", OURS), ("stock", STOCK))
    )
    ours.pytest("--snapshot-update")
    stock.stock("--snapshot-update")
    return ours, stock


def many(folder):
    ours, stock = recorded(folder, count=2000, size=16384)
    ours.write("test_bare.py", TEST.format(count=2000, size=16384, fixture="request", comparison="True"))
    runs = [(ours.pytest("test_bare.py"), ours.pytest("test_it.py"), stock.stock()) for _ in range(3)]
    bare, a, b = (min(each, key=lambda timing: timing.seconds) for each in zip(*runs, strict=True))
    note = f"best of 3; the tests alone take {bare.seconds:.2f} s; {a.megabytes:.0f} MB, stock {b.megabytes:.0f} MB"
    report("2,000 goldens of 64 KiB, passing", a.seconds, b.seconds, note)


def huge(folder):
    ours, stock = recorded(folder, count=1, size=2**26)
    ours.write("test_bare.py", TEST.format(count=1, size=2**26, fixture="request", comparison="True"))
    bare, a, b = (
        ours.pytest("test_bare.py"),
        ours.pytest("test_it.py", status=1, CHANGE="1"),
        stock.stock(status=1, CHANGE="1"),
    )
    assert f"at [{2**26 - 7}]" in a.output
    extra = [each.megabytes - bare.megabytes for each in (a, b)]
    note = f"the test alone takes {bare.seconds:.2f} s; extra memory {extra[0]:.0f} MB, stock {extra[1]:.0f} MB"
    report("one changed element in 256 MiB", a.seconds, b.seconds, note)


def skipped(folder):
    for count in (2000, 20000):
        cases = f"""
        import numpy as np
        from harness import case

        @case(dsl="torch", inputs=lambda: [np.ones(4)], params={{"n": range({count // 10})}})
        def plus(n):
            return lambda a: a + n
        """
        project = Scratch(
            folder / str(count), {"pytest.ini": "[pytest]\ngolden_cases = cases\n", "cases/many.py": cases}
        )
        archs = "--golden-arch=cpu,sm_70,sm_72,sm_75,sm_86,sm_87,sm_88,sm_101,sm_110,sm_121"
        project.pytest(archs, "--snapshot-update")
        timing = project.pytest(archs)
        report(f"{count:,} cells, nine in ten skipped", timing.seconds, note=f"{timing.megabytes:.0f} MB")
