"""The statements that a whole block carries out. Each is one entry of FEATURES."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from harness.generate import tiles
from harness.generate.assignments import assign
from harness.generate.draft import Draft, Index, Shape, Tile, need, whole
from harness.generate.expressions import condition, index, joined, literal, number, permuted, working_type
from harness.generate.tiles import maybe_part, tile
from harness.numerics import FORMATS

Feature = Callable[[Draft], None]
FEATURES: dict[Feature, float] = {}
ON_CHIP = "shared", "fragment"
_NUMBERS = "float32", "int32", "float16", "bfloat16", "int64", "uint32", "int16", "int8", "uint8", "float64"
_ATOMIC = "float32", "int32", "float16", "bfloat16", "uint32"
_TRIES = 4
# A longer kernel costs more than two short ones, and is refused more often.
_MOST_LINES = 10


def _feature(weight: float) -> Callable[[Feature], Feature]:
    def register(function: Feature) -> Feature:
        FEATURES[function] = weight
        return function

    return register


def add_features(draft: Draft, count: int) -> None:
    def after_a_barrier(draft: Draft) -> None:
        draft.line("T.sync_threads()")
        feature(draft)

    for _ in range(count):
        for _ in range(_TRIES if len(draft.text.lines) < _MOST_LINES else 0):
            feature = draft.favoured(FEATURES, 0.35)
            may_race = any(each.scope == "global" for each in draft.text.tiles) and not draft.style.is_for_cpu
            if draft.attempt(feature) or (may_race and draft.attempt(after_a_barrier)):
                break


def write_out(draft: Draft, source: Tile) -> None:
    _copy(draft, source, draft.output(source.shape, source.dtype))


def _copy(draft: Draft, source: Tile, target: Tile) -> None:
    if draft.maybe(0.75):
        draft.line(f"T.copy({tiles.sides(draft, source, target)}{_copy_hints(draft)})")
    else:
        with _parallel(draft, source.shape) as at:
            draft.line(f"{target.at(at)} = {source.at(at)}")


@contextmanager
def _parallel(draft: Draft, shape: Shape) -> Iterator[tuple[Index, ...]]:
    lanes = tuple(Index(name, extent) for name, extent in zip("ijh", shape, strict=False))
    # On a CPU all tiles are local, and TileLang keeps Parallel loops away from those.
    is_parallel = not (draft.style.is_for_cpu and tiles.existing(draft, scopes=["local"]))
    kind = "T.Parallel" if is_parallel else "T.grid" if len(shape) > 1 else "T.serial"
    with draft.block(f"for {joined(lanes)} in {kind}({joined(shape)}):", lanes=lanes, is_parallel=is_parallel):
        yield lanes


def _copy_hints(draft: Draft) -> str:
    hints = ["disable_tma=True", 'eviction_policy="evict_first"', "coalesced_width=1"]
    return f", {draft.pick(hints)}" if draft.maybe(0.08) and not draft.style.is_for_cpu else ""


def _body(draft: Draft) -> None:
    """What an earlier turn or branch did would be lost, if nothing wrote it out."""
    need(draft.scope.depth <= 3)
    add_features(draft, draft.pick([1, 1, 2, 2]))
    if draft.maybe(0.6):
        draft.attempt(store)
    if draft.maybe(0.3):
        add_features(draft, 1)


# Copies and fills.


@_feature(4)
def load(draft: Draft) -> None:
    target = tile(draft, scopes=ON_CHIP, is_overwritten=True)
    target = maybe_part(draft, target)
    dtype = target.dtype if draft.maybe(0.85) else draft.pick(["float32", working_type(target.dtype)])
    _copy(draft, draft.source(target.shape, dtype), target)


@_feature(3)
def store(draft: Draft) -> None:
    write_out(draft, maybe_part(draft, tile(draft)))


@_feature(4)
def move(draft: Draft) -> None:
    source = tile(draft)
    piece = maybe_part(draft, source)
    if piece.shape != source.shape and len(piece.shape) == len(source.shape) and draft.maybe(0.6):
        target = tiles.part(draft, tile(draft, source.shape), piece.shape)
    else:
        target = tile(draft, piece.shape, is_overwritten=True)
    need(target.name != source.name and (target.dtype == source.dtype or "float8" not in target.dtype + source.dtype))
    _copy(draft, piece, target)


@_feature(3)
def fill(draft: Draft) -> None:
    target = tile(draft)
    target = tiles.part(draft, target) if target.scope != "fragment" and draft.maybe(0.6) else target
    value = literal(draft, target.dtype) if draft.maybe(0.75) else number(draft, target.dtype, 1)
    draft.line(f"T.fill({target}, {value})" if draft.maybe(0.8) else f"T.clear({target})")


@_feature(1)
def transpose(draft: Draft) -> None:
    source = tile(draft, scopes=["shared"], rank=2)
    target = tile(draft, source.shape[::-1], [source.dtype], ["shared"], is_overwritten=True)
    need(source.is_whole and target != source)
    draft.line(f"T.transpose({source}, {target})")


@_feature(1)
def reshape(draft: Draft) -> None:
    source = tile(draft, scopes=ON_CHIP)
    size = math.prod(source.shape)
    shape = draft.pick([(size,), *((size // each, each) for each in (2, 8, draft.style.rows) if size % each == 0)])
    need(shape != source.shape and source.name[0] != "r")
    draft.text.allocations.append(
        f"{(name := draft.name('r'))} = T.{draft.pick(['reshape', 'view'])}({source}, {shape})"
    )
    draft.text.tiles.append(whole(name, source.scope, source.dtype, shape))


# Element by element.


@_feature(1)
def unpack(draft: Draft) -> None:
    """Only copies write types of half a byte, since two threads that each wrote a half would race."""
    need(not draft.style.is_for_cpu)
    target = tile(draft, dtypes=["float32", "float16", "int32"], is_overwritten=True)
    need(target.shape[-1] % 2 == 0)
    dtype = draft.pick(["int4", "uint4", *["float4_e2m1fn"] * FORMATS[target.dtype].is_float])
    packed = draft.parameter("A", target.shape, dtype)
    if draft.maybe(0.5):
        source, packed = packed, tiles.blank(draft, target.shape, dtype, "shared", is_plain=True)
        draft.text.tiles.remove(packed)
        draft.line(f"T.copy({source}, {packed})")
    with _parallel(draft, target.shape) as at:
        read = [permuted(draft, each) for each in at] if draft.maybe(0.3) else at
        draft.line(f'{target.at(at)} = T.cast({packed.at(read)}, "{target.dtype}")')


@_feature(7)
def update(draft: Draft) -> None:
    target = tile(draft, is_overwritten=draft.maybe(0.3))
    target = tiles.part(draft, target) if draft.maybe(0.04 if target.scope == "fragment" else 0.2) else target
    with _parallel(draft, target.shape) as at:
        is_moved = target.scope != "fragment" and draft.maybe(0.2)
        assign(draft, target.at([permuted(draft, each) for each in at] if is_moved else at), target.dtype)


@_feature(4)
def compute(draft: Draft) -> None:
    shape = tile(draft).shape
    shape = shape if draft.maybe(0.75) else draft.pick([shape[:1], shape[::-1], (draft.random.randint(1, 200),)])
    target = draft.output(shape, draft.pick(draft.style.dtypes))
    with _parallel(draft, shape) as at:
        assign(draft, target.at(at), target.dtype)


@_feature(3)
def by_thread(draft: Draft) -> None:
    threads, dtype = draft.style.threads, draft.pick(draft.style.dtypes)
    need(threads > 1)
    tile(draft)
    if "tx = T.get_thread_binding()" not in draft.text.allocations:
        draft.text.allocations.insert(0, "tx = T.get_thread_binding()")
    own = Index("tx", threads)
    if draft.maybe(0.5):
        target = tile(draft, scopes=["shared"])
        count = min(threads, target.shape[-1], draft.pick([1, 32, threads, threads]))
        with draft.block(f"if tx < {count}:", lanes=(Index("tx", count),)):
            assign(draft, target.at([*(draft.random.randrange(each) for each in target.shape[:-1]), own]), target.dtype)
        return
    turn = Index(draft.name("k"), draft.pick([1, 1, 2, 4, 8]))
    if turn.extent == 1:
        target, outer = draft.output((threads,), dtype), draft.scope.names
        draft.scope.lanes, known = (own,), draft.scope.indices
        assign(draft, target.at([own]), dtype)
        draft.scope.lanes, draft.scope.names, draft.scope.indices = (), outer, known
        return
    target, kind = draft.output((threads, turn.extent), dtype), draft.pick(["T.serial", "T.unroll", "T.vectorized"])
    with draft.block(f"for {turn} in {kind}({turn.extent}):", lanes=(own, turn)):
        assign(draft, target.at([own, turn]), dtype)


@_feature(1)
def by_all_threads(draft: Draft) -> None:
    """Serial loops, in which every thread does the same."""
    source = tile(draft)
    source = source if math.prod(source.shape) <= 64 else tiles.part(draft, source)
    need(math.prod([*source.shape, *(each.extent for each in draft.scope.counters)]) <= 128)
    target = draft.output(source.shape, source.dtype)
    at = [Index(draft.name("k"), each) for each in source.shape]
    kind = "T.grid" if len(at) > 1 else draft.pick(["T.serial", "T.unroll"])
    with draft.block(f"for {joined(at)} in {kind}({joined(source.shape)}):"):
        draft.line(f"{target.at(at)} = {source.at(at)}")


@_feature(1)
def bind_a_name(draft: Draft) -> None:
    dtype = working_type(draft.pick(draft.style.dtypes))
    draft.line(f"{(name := draft.name('x'))} = {number(draft, dtype, 1)}")
    draft.scope.names += ((name, dtype),) * 3


# Reductions, scans, atomics and GEMM.


@_feature(4)
def reduce(draft: Draft) -> None:
    source = tile(draft, dtypes=_NUMBERS, scopes=ON_CHIP)
    axis, form = draft.random.randrange(len(source.shape)), FORMATS[source.dtype]
    shape = (*source.shape[:axis], *source.shape[axis + 1 :]) or (1,)
    clears, kinds = draft.maybe(0.7), ["sum", "sum", "max", "min", *["absmax"] * form.signed]
    target = tile(draft, shape, [source.dtype], ON_CHIP, is_overwritten=clears)
    need(target.name != source.name)
    tiles.need_a_layout(draft, source.shape)
    kind = draft.pick(kinds + ["abssum"] * clears + ["bitand", "bitor", "bitxor"] * (not form.is_float))
    draft.line(f"T.reduce_{kind}({source}, {target}, dim={axis}{'' if clears else ', clear=False'})")


@_feature(1.5)
def reducer(draft: Draft) -> None:
    need(not draft.style.is_for_cpu)
    source, name = tile(draft, dtypes=["float32", "int32", "float16"], rank=2), draft.name("total")
    axis, operation = draft.pick([0, 1]), draft.pick(["sum", "sum", "max", "min"])
    target = tile(draft, (source.shape[axis],), [source.dtype], ["fragment"], is_overwritten=True)
    draft.text.allocations.append(f'{name} = T.alloc_reducer({target.shape}, "{source.dtype}", op="{operation}")')
    draft.line(f"T.reducer_init({name})")
    with _parallel(draft, source.shape) as at:
        operand = source.at(at) if draft.maybe(0.6) else number(draft, source.dtype, 1)
        draft.line(f"T.reducer_update({name}[{at[axis]}], {operand})")
    draft.line(f"T.finalize_reducer({name}, {target})")


@_feature(2)
def scan(draft: Draft) -> None:
    need(not draft.style.is_for_cpu)
    source = tile(draft, dtypes=_NUMBERS[:6], scopes=ON_CHIP)
    source = maybe_part(draft, source) if source.scope == "shared" else source
    need(len(source.shape) < 3 and draft.style.threads.bit_count() == 1)
    places = [source]
    if draft.maybe(0.5):
        places.append(tile(draft, source.shape, [source.dtype], [source.scope], is_overwritten=True))
    # A scan of shared memory takes no other layout.
    need(not any(f"{{{each.name}:" in line for each in places for line in draft.text.allocations) or draft.maybe(0.1))
    options = f"dim={draft.random.randrange(len(source.shape))}{', reverse=True' if draft.maybe(0.3) else ''}"
    draft.line(f"T.{draft.pick(['cumsum', 'cumsum', 'cummax'])}({joined(places)}, {options})")


@_feature(4)
def atomic(draft: Draft) -> None:
    if draft.maybe(0.3):
        dtype = draft.pick([each for each in draft.style.dtypes if each in _ATOMIC])
        target = draft.window("C", tile(draft).shape, dtype, ())
    else:
        target = tile(draft, dtypes=_ATOMIC, scopes=["global", "global", "shared"])
    name = f"T.atomic_{draft.pick(['add', 'add', 'max', 'min'])}"
    dtype = target.dtype if draft.maybe(0.6) else draft.pick(["float32", "int32", *draft.style.dtypes])
    if draft.maybe(0.3):
        source = tile(draft, target.shape, [working_type(dtype)], ON_CHIP)
        need(source.name != target.name)
        draft.line(f"{name}({target}, {source})")
        return
    is_scattered = draft.maybe(0.3)
    with _parallel(draft, tiles.any_shape(draft) if is_scattered else target.shape) as at:
        operand = literal(draft, working_type(dtype)) if draft.maybe(0.2) else number(draft, dtype, 1)
        place = target.at([index(draft, each) for each in target.shape] if is_scattered else at)
        draft.line(f"{name}({place}, {operand})")


# By the type of the operands, those in which it may add.
_SUMS = {"float16": ["float32", "float32", "float16"], "bfloat16": ["float32"], "int8": ["int32"]}
_SUMS |= {"float32": ["float32"], "float8_e4m3fn": ["float32"]}


@_feature(2)
def gemm(draft: Draft) -> None:
    style = draft.style
    dtype = draft.pick([each for each in style.dtypes if each in _SUMS] or ["float16"])
    rows, columns, depth = style.rows, style.columns, draft.pick([32, 64] if style.threads > 1 else [3, 8, 16])
    warps = 4 if draft.scope.is_in_group else style.threads // 32
    need(style.is_for_cpu or warps.bit_count() == 1)
    if not style.is_for_cpu and (rows % 16 or columns % 16 or rows * columns < 256 * warps):
        rows, columns = 16 * min(warps, 4), 32
    sum_type, is_narrow = draft.pick(_SUMS[dtype]), FORMATS[dtype].bits == 8
    reach = min(style.reach, 1 if sum_type == "float16" or "float8" in dtype else 400 // style.divisor**2)
    flags = {"transpose_A": draft.maybe(0.2) and not is_narrow, "transpose_B": draft.maybe(0.4) or is_narrow}
    flags["clear_accum"] = draft.maybe(0.3)

    def operand(shape: Shape, is_transposed: bool, scope: str) -> Tile:
        shape = shape[::-1] if is_transposed else shape
        known = tiles.existing(draft, shape, [dtype], [scope])
        return (
            draft.pick(known)
            if known and draft.maybe(0.7)
            else tiles.loaded(draft, shape, dtype, scope, reach=reach, is_plain=True)
        )

    a = operand((rows, depth), flags["transpose_A"], draft.pick(["shared", "shared", "fragment"]))
    b = operand((depth, columns), flags["transpose_B"], "shared")
    c = tile(draft, (rows, columns), [sum_type], ["fragment"], is_overwritten=flags["clear_accum"])
    options = [f"{name}=True" for name, is_set in flags.items() if is_set]
    options += [f"policy=T.GemmWarpPolicy.{draft.pick(['FullRow', 'FullCol'])}"] * draft.maybe(0.3)
    draft.line(f"T.gemm({joined([a, b, c, *options])})")


# Control flow.


@_feature(3)
def loop(draft: Draft) -> None:
    name, turns, start, step = draft.name("k"), draft.pick([2, 2, 3, 4]), draft.pick([1, 2, 5]), draft.pick([2, 3])
    stop = start + (turns - 1) * step + draft.random.randint(1, step)
    kind = draft.pick(["T.serial", "T.serial", "T.unroll"])
    forms = [
        lambda: (f"{kind}({turns})", name),
        lambda: (f"{kind}({start}, {start + turns})", f"{name} - {start}"),
        lambda: (f"{kind}({start}, {stop}, {step})", f"({name} - {start}) // {step}"),
        lambda: (f"T.serial({turns - 1}, -1, -1)", name),
        lambda: (f"T.serial({draft.scalar(1, turns)})", name),
    ]
    head, counter = draft.pick(forms + forms[:1] * 2)()
    with draft.block(f"for {name} in {head}:", counters=[Index(counter, turns)]):
        _body(draft)
        if draft.maybe(0.15):
            with draft.block(f"if {condition(draft)}:"):
                draft.line("break")


@_feature(1)
def while_loop(draft: Draft) -> None:
    turn = Index(draft.name("v"), draft.pick([2, 3]))
    draft.line(f'{turn} = T.alloc_var("int32", init=0)')
    with draft.block(f"while {turn} < {turn.extent}:", counters=[Index(f"{turn} - 1", turn.extent)]):
        draft.line(f"{turn} += 1")
        _body(draft)


@_feature(5)
def pipeline(draft: Draft) -> None:
    need(not draft.scope.is_pipelined and not draft.scope.is_in_group)
    turn = Index(draft.name("k"), draft.pick([2, 3, 4, 5]))
    bound = draft.scalar(1, turn.extent) if draft.maybe(0.2) else turn.extent
    if not draft.style.is_for_cpu and draft.maybe(0.5):
        draft.text.switches.append("tl.disable_warp_specialized")
    head = f"for {turn} in T.Pipelined({bound}, num_stages={draft.pick([1, 2, 2, 3])}):"
    known = len(draft.text.tiles)
    with draft.block(head, counters=[turn], is_pipelined=True):
        add_features(draft, draft.pick([0, 0, 1]))
        # A pipeline has nothing to do without a copy into shared memory.
        target = tile(draft, scopes=["shared"], is_overwritten=True)
        if target in draft.text.tiles[:known] and draft.maybe(0.5):
            target = tiles.blank(draft, target.shape, target.dtype, "shared")
        workspaces = tiles.existing(draft, target.shape, scopes=["global"])
        source = draft.pick(workspaces) if workspaces else draft.window("A", target.shape, target.dtype, [turn])
        if target in draft.text.tiles[:known] and draft.maybe(0.4):
            write_out(draft, target)
        _copy(draft, source, target)
        add_features(draft, draft.pick([0, 1, 2]))
        if draft.maybe(0.7):
            write_out(draft, target)
    # TileLang mostly refuses a staged tile that is written twice in a turn, or used after the loop.
    did = draft.kernel().meaning().traits.values()
    need(not any("pipelined shared: write then write" in each for each in did) or draft.maybe(0.2))
    if draft.maybe(0.85):
        draft.text.tiles = [each for each in draft.text.tiles if each != target]


@_feature(2)
def branch(draft: Draft) -> None:
    for head in [f"if {condition(draft)}:", "else:"][: draft.pick([1, 1, 2])]:
        with draft.block(head):
            _body(draft)


@_feature(2)
def warp_groups(draft: Draft) -> None:
    need(draft.style.threads >= 256 and not draft.scope.is_in_group and not draft.scope.is_pipelined)
    for group in draft.random.sample(range(2), draft.pick([1, 2])):
        draft.line("T.sync_threads()")
        with draft.block(f"with T.ws({group}):", is_in_group=True):
            _body(draft)
    draft.line("T.sync_threads()")
