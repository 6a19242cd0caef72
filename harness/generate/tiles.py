"""Chooses the tiles that a feature works on: mostly ones that other features have used."""

from collections.abc import Callable, Sequence

from harness.generate.draft import Draft, Shape, Tile, need, whole
from harness.numerics import FORMATS


def _swizzled(tile: Tile) -> str:
    need(len(tile.shape) == 2 and tile.shape[0] % 8 == 0 and tile.shape[1] * FORMATS[tile.dtype].bits % 256 == 0)
    return f"layout.make_swizzled_layout({tile})"


def _transposed(tile: Tile) -> str:
    need(len(tile.shape) == 2)
    return f"T.Layout({tile.shape}, lambda i, j: (j, i))"


def _padded(tile: Tile) -> str:
    need(len(tile.shape) == 2)
    return f"T.Layout({tile.shape}, lambda i, j: i * {tile.shape[1] + 4} + j)"


SHARED_LAYOUTS: dict[Callable[[Tile], str] | None, float] = {None: 12, _swizzled: 8, _transposed: 1, _padded: 1}


def any_shape(draft: Draft) -> Shape:
    rows, columns = draft.style.rows, draft.style.columns
    return draft.pick([(rows, columns)] * 8 + [(columns,)] * 6 + [(rows,), (columns, rows)] * 2 + [(2, rows, columns)])


def need_a_layout(draft: Draft, shape: Shape) -> None:
    """TileLang finds few for odd extents, and takes seconds over it."""
    need(all(each.bit_count() == 1 for each in (*shape, draft.style.threads)) or draft.maybe(0.12))


def _annotate(draft: Draft, tile: Tile) -> None:
    text = None
    if tile.scope == "shared" and len(tile.shape) == 2 and (choice := draft.favoured(SHARED_LAYOUTS, 0.7)):
        text = choice(tile)
    elif tile.scope == "fragment" and len(tile.shape) == 2 and not draft.scope.is_in_group and draft.maybe(0.06):
        (rows, columns), threads = tile.shape, draft.style.threads
        need(rows * columns % threads == 0)
        flat = draft.pick([f"(i * {columns} + j)", f"(j * {rows} + i)"])
        share = rows * columns // threads
        places = draft.pick([f"{flat} % {threads}, {flat} // {threads}", f"{flat} // {share}, {flat} % {share}"])
        text = f"T.Fragment({tile.shape}, lambda i, j: ({places}))"
    if text:
        draft.text.allocations.append(f"T.annotate_layout({{{tile}: {text}}})")


def blank(draft: Draft, shape: Shape, dtype: str, scope: str, *, is_plain: bool = False) -> Tile:
    """One that the caller fills."""
    if scope == "global":
        tile = draft.window("G", shape, dtype, draft.scope.counters)
    else:
        scope = "local" if draft.style.is_for_cpu else scope
        if scope == "fragment":
            need_a_layout(draft, shape)
        tile = whole(draft.name(scope[0]), scope, dtype, shape)
        is_static = scope == "shared" and draft.maybe(0.05)
        options = ', scope="shared"' if is_static else ""
        draft.text.allocations.append(f'{tile} = T.alloc_{scope}({shape}, "{dtype}"{options})')
        if not is_plain:
            _annotate(draft, tile)
    draft.text.tiles.append(tile)
    return tile


def sides(draft: Draft, source: Tile, target: Tile) -> str:
    """The first arguments of a copy."""
    return f"{source.beside(target)}, {target.beside(source)}" if draft.maybe(0.5) else f"{source}, {target}"


def loaded(
    draft: Draft, shape: Shape, dtype: str, scope: str, *, reach: int | None = None, is_plain: bool = False
) -> Tile:
    """From a new input, here or at the top of the kernel."""
    tile = blank(draft, shape, dtype, scope, is_plain=is_plain)
    if scope == "global":
        return tile
    if draft.maybe(0.5) or draft.scope.is_in_group:
        draft.line(f"T.copy({sides(draft, draft.source(shape, dtype, reach), tile)})")
    else:
        draft.text.loads.append(f"T.copy({sides(draft, draft.window('A', shape, dtype, (), reach), tile)})")
    return tile


def existing(
    draft: Draft, shape: Shape | None = None, dtypes: Sequence[str] = (), scopes: Sequence[str] = (), rank: int = 0
) -> list[Tile]:
    return [
        each
        for each in draft.text.tiles
        if shape in (None, each.shape)
        and (not dtypes or each.dtype in dtypes)
        and (not scopes or each.scope in scopes or (each.scope == "local" and draft.style.is_for_cpu))
        and rank in (0, len(each.shape))
    ]


def tile(
    draft: Draft,
    shape: Shape | None = None,
    dtypes: Sequence[str] = (),
    scopes: Sequence[str] = (),
    rank: int = 0,
    *,
    is_overwritten: bool = False,
) -> Tile:
    if (known := existing(draft, shape, dtypes, scopes, rank)) and draft.maybe(0.55 if is_overwritten else 0.85):
        # The last ones most, so that values flow from feature to feature.
        return draft.random.choices(known, range(1, len(known) + 1))[0]
    style = draft.style
    shape = shape or {0: any_shape(draft), 1: (style.columns,), 2: (style.rows, style.columns)}[rank]
    dtype = draft.pick([each for each in style.dtypes if not dtypes or each in dtypes] or dtypes)
    scope = draft.pick([each for each in style.scopes if not scopes or each in scopes] or scopes)
    return (blank if is_overwritten else loaded)(draft, shape, dtype, scope)


def part(draft: Draft, of: Tile, shape: Shape | None = None) -> Tile:
    """A window, a row or a column. A `shape` must be that of a window."""
    axes: list[str | tuple[str, int]] = []
    for position, extent in enumerate(of.shape):
        odd = draft.random.randint(1, extent)
        length = shape[position] if shape else draft.pick([extent, max(1, extent // 2), max(1, extent // 4), odd])
        spare, counters = extent - length, [each for each in draft.scope.counters if each.extent * length <= extent]
        start = draft.pick([0, spare, min(spare, length), draft.random.randint(0, spare)])
        at = f"({draft.pick(counters)}) * {length}" if counters and draft.maybe(0.6) else str(start)
        is_one_index = not shape and position == 0 and len(of.shape) > 1 and draft.maybe(0.25)
        axes.append(at if is_one_index else (at, length))
    return of.within(axes)


def maybe_part(draft: Draft, of: Tile) -> Tile:
    return part(draft, of) if draft.maybe(0.12 if of.scope == "fragment" else 0.35) else of
