"""Times kernel-golden beside the stock way: `python benchmarks/run.py [NAME]...`. See docs/performance.md."""

import tempfile
from pathlib import Path

import capture
import casts
import cells
import click
import commands
import examples
import fuzz
import old_corpus
import real_kernels
import releases
import simulation
import storage
from scratch import REPOSITORY, Scratch, report


def start_up(folder):
    plain = Scratch(folder, {"test_it.py": "def test_it(): pass"})
    corpus = Scratch(folder, {})
    corpus.root = REPOSITORY

    def best(run, *arguments):
        return min(run(*arguments).seconds for _ in range(5))

    report("golden --help", best(corpus.run, "harness", "--help"))
    report("golden list", best(corpus.run, "harness", "list"))
    report("pytest --collect-only", best(corpus.pytest, "--collect-only"))
    report("the plugin in a project with no cases", best(plain.pytest) - best(plain.stock))


OTHERS = {
    "start-up": start_up,
    "commands": commands.run,
    "many-goldens": storage.many,
    "huge-golden": storage.huge,
    "skipped": storage.skipped,
    "exhaustive": cells.exhaustive,
    "simulation": simulation.run,
    "real-kernels": real_kernels.run,
    "old-corpus": old_corpus.run,
    "examples": examples.run,
    "capture": capture.run,
    "planted-ulp": capture.planted,
    "fuzz": fuzz.run,
    "bisect": releases.bisect,
}
NAMES = ["tilelang-cuda", "tilelang-cutedsl", "tilelang-c", "history", *OTHERS]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--kernels", default=324, show_default=True, help="The size of the suite of a backend.")
@click.option("--family", default="integers", show_default=True, help="The elementwise case file of a history.")
@click.option("--sample", type=int, help="Run the stock way on so many of the kernels, and scale its time.")
def main(names, kernels, family, sample):
    for name in names or NAMES:
        with tempfile.TemporaryDirectory() as folder:
            if name in OTHERS:
                OTHERS[name](Path(folder))
            elif name == "history":
                releases.history(Path(folder), family)
            else:
                casts.run(Path(folder), name, kernels, sample)


if __name__ == "__main__":
    main()
