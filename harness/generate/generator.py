"""The kernel of a seed and a number."""

import itertools
import random
from functools import partial

from harness.generate.draft import Draft, Style
from harness.generate.edits import applied
from harness.generate.features import add_features, write_out
from harness.generate.kernel import GeneratedKernel

_DTYPES = {"float32": 6, "int32": 6, "float16": 6, "bfloat16": 2, "int8": 2, "uint8": 1.5, "int16": 1, "uint16": 0.7}
_DTYPES |= {"uint32": 1, "int64": 1.5, "uint64": 0.5, "float64": 0.7, "bool": 0.7}
_DTYPES |= {"float8_e4m3fn": 0.5, "float8_e5m2": 0.3}
# Each chooses other passes, and none may change a result.
_SWITCHES = "tl.enable_aggressive_shared_memory_merge", "tl.disable_wgmma", "tl.enable_lower_ldgstg"
_GRIDS = {(1,): 64, (2,): 14, (3,): 10, (2, 2): 4, (1, 3): 3, (2, 3): 2, (3, 2): 1, (2, 1, 2): 2}
_NOT_IN_C = "bfloat16", "float8_e4m3fn", "float8_e5m2"


def _style(chance: random.Random, *, is_for_cpu: bool) -> Style:
    threads = 1 if is_for_cpu else chance.choice([32, 64, 64, 128, 128, 128, 128, 128, 256, 256, 96])
    is_odd = chance.random() < 0.25
    rows = chance.choice([3, 5, 6, 7, 12, 17, 24] if is_odd and chance.random() < 0.6 else [2, 4, 8, 16, 16, 32, 64])
    columns = chance.choice([7, 12, 24, 33, 48, 63, 100] if is_odd else [8, 16, 32, 32, 64, 64, *[max(threads, 4)] * 2])
    # A CPU's loops are serial, which the sequential meaning is slow at.
    columns = min(columns, columns % 16 + 16) if is_for_cpu else columns
    dtypes = {name: weight for name, weight in _DTYPES.items() if not (is_for_cpu and name in _NOT_IN_C)}
    scopes = ["shared"] * chance.randint(1, 4) + ["fragment"] * chance.randint(0, 4) + ["global"] * chance.randint(0, 2)
    # TileLang's prover takes twice as long over a large tile, which few faults need.
    most_elements = 64 if is_for_cpu else chance.choice([512, 512, 2048])
    (grid,) = chance.choices(list(_GRIDS), list(_GRIDS.values()))
    is_persistent = len(grid) > 1 and chance.random() < 0.35
    return Style(
        is_for_cpu=is_for_cpu,
        threads=threads,
        grid=grid,
        persistent=(chance.choice([1, 2, 3]), chance.choice([1, 2, 8])) if is_persistent else None,
        rows=min(rows, max(2, most_elements // columns)),
        columns=columns,
        dtypes=chance.choices(list(dtypes), list(dtypes.values()), k=chance.choice([1, 1, 2, 3])),
        scopes=scopes,
        reach=chance.choice([1, 3, 7, 7, 15, 15, 100, 400, 2**34]),
        divisor=chance.choice([1, 1, 4]),
        ragged=0.6 * (chance.random() < 0.2),
        dynamic=0.5 * (chance.random() < 0.07),
        strided=0.6 * (chance.random() < 0.1),
    )


def generate(seed: int, number: int, *, is_for_cpu: bool) -> GeneratedKernel:
    for attempt in itertools.count():
        chance = random.Random(f"{seed} {number} {attempt}")
        draft = Draft(chance, _style(chance, is_for_cpu=is_for_cpu))
        draft.text.switches += [each for each in _SWITCHES if not is_for_cpu and draft.maybe(0.04)]
        if len(draft.style.grid) > 1 and not is_for_cpu and draft.maybe(0.4):
            order = draft.pick(["row", "column"])
            draft.text.allocations.append(f'T.use_swizzle({draft.pick([1, 2, 10])}, order="{order}")')
        add_features(draft, chance.choice([1, 2, 2, 2, 3, 3]))
        for tile in [each for each in draft.text.tiles if each.scope != "global"][-2:]:
            draft.attempt(partial(write_out, source=tile))
        if draft.text.lines and (kernel := applied(draft.kernel(), [])):
            return kernel
    raise AssertionError
