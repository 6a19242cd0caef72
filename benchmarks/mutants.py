"""Deletes each barrier, wait and fence in turn, and holds the simulator's verdicts to those of a GPU.

`make FOLDER` needs the compilers and no GPU. `check FOLDER` needs a GPU and compute-sanitizer, and no compiler.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
from msgspec.structs import replace

from harness.cli.common import selecting, session_for
from harness.core import Program, Target
from harness.core.ptx_text import PtxText
from harness.run import bundle, model

SYNCHRONISING = re.compile(
    r"(?m)^\s*(?:@\S+\s+)?((?:bar|barrier|fence|membar|wgmma\.(?:fence|wait)|cp\.async(?:\.bulk)?\.wait"
    r"|mbarrier\.try_wait)[\w.:]*)\s*([^,;]*)[^;]*;"
)


def mutants_of(text):
    """A deleted wait always succeeds."""
    found = list(SYNCHRONISING.finditer(text))
    yield "unchanged", text
    for opcode in dict.fromkeys(each[1] for each in found):
        alike = [each for each in found if each[1] == opcode]
        for index, each in enumerate(alike):
            stand_in = f"\nsetp.eq.u32 {each[2]}, 0, 0;" if "try_wait" in opcode else "\n"
            yield f"{opcode} {index + 1} of {len(alike)}", text[: each.start()] + stand_in + text[each.end() :]


def assembled(text, arch):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        subprocess.run(["ptxas", f"-arch={arch}", "-o", cubin.name, "-"], input=text, text=True, check=True)
        return cubin.read()


@click.group()
def main():
    pass


@main.command()
@selecting
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--variant", default="", help="A pattern. The last variant that matches it is taken from each cell.")
def make(selection, cells, folder, variant):
    session, tasks, verdicts = session_for(selection), [], {}
    blobs = session.blobs
    for task in session.build(cells):
        programs = [
            each for name, each in task.variants.items() if isinstance(each, Program) and re.search(variant, name)
        ]
        for program in programs[-1:]:
            (entry,), arch = program.code.entries, Target.parse(task.target).compiled_arch
            text = PtxText(blobs.get(program.code.ptx).decode()).standalone(entry)
            for what, mutant in mutants_of(f".version 9.0\n.target {arch}\n.address_size 64\n{text}"):
                name = f"mutant_{folder.name}_{len(tasks)}_"
                mutant = mutant.replace(entry, name)
                code = replace(program.code, entries=(name,), ptx=blobs.put(mutant.encode()), digest=name)
                changed = replace(program, code=replace(code, binary=blobs.put(assembled(mutant, arch))))
                outcome = model.observe(changed, blobs.get_tensors(task.inputs), blobs, blobs, arch.rstrip("a"))
                tasks.append(replace(task, id=name, variants={"default": changed}))
                verdicts[name] = task.id, what, outcome.kind
    bundle.write_bundle(folder / "bundle", tasks, blobs)
    (folder / "simulated.json").write_text(json.dumps(verdicts, indent=0))
    print(f"{len(tasks)} kernels:", dict(Counter(kind for *_, kind in verdicts.values())))


def run(tasks, source, *wrapper, seconds):
    with tempfile.TemporaryDirectory() as scratch:
        bundle.write_bundle(Path(scratch, "in"), tasks, source)
        command = [*wrapper, sys.executable, "-m", "harness", "run", "in", "-o", "out", f"--timeout={seconds}"]
        said = subprocess.run(command, cwd=scratch, capture_output=True, text=True).stdout
        return {result.id: result.outcomes["default"] for result, _ in bundle.read_results(Path(scratch, "out"))}, said


@main.command()
@click.argument("folder", type=click.Path(path_type=Path))
def check(folder):
    tasks, source = bundle.read_bundle(folder / "bundle"), bundle.blobs_in(folder / "bundle")
    verdicts = json.loads((folder / "simulated.json").read_text())
    ran, _ = run(tasks, source, seconds=5)
    right = {cell: ran[name] for name, (cell, what, _) in verdicts.items() if what == "unchanged"}
    sanitizer = "compute-sanitizer", "--tool=racecheck", "--target-processes=all", "--print-limit=0"
    ending = [each for each in tasks if ran[each.id].kind not in ("timed-out", "crashed")]
    # In parts, so that the reports of different workers do not run into each other.
    with ThreadPoolExecutor() as pool:
        parts = pool.map(lambda part: run(ending[part::4], source, *sanitizer, seconds=20)[1], range(4))
        reported = set(re.findall(r"mutant_\w+?_\d+_", "".join(parts)))
    counts = Counter()
    for name, (cell, what, kind) in verdicts.items():
        fails = (ran[name].kind, ran[name].bits) != ("bits", right[cell].bits)
        seen = ["racecheck"] * (name in reported) + [f"fails ({ran[name].kind})"] * fails
        counts[what == "unchanged", kind not in ("bits", "unchecked"), bool(seen)] += 1
        print(f"{cell}  {what}: simulated {kind}; on the GPU {', '.join(seen) or 'nothing shows'}")
    for (is_unchanged, is_flagged, shows), count in sorted(counts.items()):
        what = "unchanged kernels" if is_unchanged else "mutants"
        print(f"{count} {what}: {'' if is_flagged else 'not '}flagged, and {'it' if shows else 'nothing'} shows")
    raise SystemExit(counts[False, False, True] > 0)


if __name__ == "__main__":
    main()
