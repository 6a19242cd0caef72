"""`golden fuzz`: how many programs get a verdict, how fast, and how far its findings shrink."""

import json
from statistics import median

from scratch import REPOSITORY, Scratch, report


def run(folder):
    project = Scratch(folder, {})
    # For the faults that this repository declares.
    project.root = REPOSITORY
    for backend, count in (("tilelang-cuda", 2008), ("tilelang-c", 600)):
        options = f"--backend={backend}", f"--count={count}", "-o", folder / backend, "--json", folder / "run.json"
        timing = project.run("harness", "fuzz", "--seed=5", *options, status=None)
        told = json.loads((folder / "run.json").read_text())
        note = f"{count / told['seconds']:.1f} a second, {told['judged']:,} judged, {len(told['findings'])} findings"
        report(f"{count:,} programs on {backend}", timing.seconds, note=note)
        if told["findings"]:
            lines, seconds = (median(each[key] for each in told["findings"]) for key in ("lines", "seconds"))
            print(f"  the median finding has {lines:g} lines, and its candidates took {seconds:.3g} s")
