"""Indices, conditions and numbers.

In a template `a` and `b` are operands, `t` and `u` are those that are no literal, `c` is a condition and `k` a count.
"""

import string
from collections.abc import Callable, Sequence

from harness.generate import tiles
from harness.generate.draft import Draft, Index, Tile
from harness.numerics import FORMATS


def _table(common: str, rare: str = "") -> dict[str, float]:
    return dict.fromkeys(common.split(";"), 3.0) | dict.fromkeys(filter(None, rare.split(";")), 1.0)


_ANY = _table(
    "({a} + {b});({a} - {b});({a} * {b});T.max({a}, {b});T.min({a}, {b});T.if_then_else({c}, {a}, {b})",
    "(-{a});T.abs({a});T.clamp({a}, 1, {k});({a} if {c} else {b});T.Select({c}, {t}, {u})",
)
OPERATORS = {
    "float": _ANY | _table("({a} / {power})", "T.floor({a});T.ceil({a});T.trunc({a});T.sqrt({a} * {a})"),
    "int": _ANY
    | _table(
        "({a} // {divisor});({a} % {divisor});({a} & {b});({a} | {b});({a} ^ {b});({a} >> {k});({a} << {k})",
        "(~{a});T.truncdiv({a}, {divisor});T.truncmod({a}, {divisor});T.ceildiv({a}, {k});({k} // (T.abs({a}) + 1))",
    ),
}
# Here `n` is the extent of `a`, and `m` any number up to it.
INDEX_FORMS = _table(
    "({a} + {m});({a} * {k});({a} // {k});({a} % {k});({n} - 1 - {a});({a} * {k} + {b});({a} + {b})",
    "({a} - {m});({m} - {a});({a} - {b});({a} ^ {k});({a} & {m});({a} >> 1);T.min({a}, {m});T.max({a}, {m});"
    "({a} * {b});({a} // {k} * {k});({a} * -{k});T.truncmod({a}, {k});T.truncdiv({a}, {k});T.ceildiv({a}, {k});"
    "({a} // -{k});({a} % -{k})",
)
COMPARISONS = _table("<;<=;>;>=;==;!=")
CONNECTIVES = _table("({a} and {b});({a} or {b})", "(not {a});({a} & {b});({a} | {b});({a} != {b})")


def _filled(template: str, **makers: Callable[[], object]) -> str:
    """Only what the template names is made, since an operand may add an input."""
    named = dict.fromkeys(name for _, name, _, _ in string.Formatter().parse(template) if name)
    return template.format(**{name: makers[name]() for name in named})


def working_type(dtype: str) -> str:
    """Nobody computes in these."""
    return "int32" if dtype == "bool" else "float32" if dtype.startswith("float8") else dtype


def literal(draft: Draft, dtype: str) -> str:
    form = FORMATS[dtype]
    if dtype == "bool":
        return draft.pick(["True", "False"])
    number = draft.pick([0, 1, 2, 3, 4, 5, 7, 8, *[-1, -2, -3, -5] * form.signed])
    if draft.maybe(0.05) and form.bits > 8:
        number = draft.pick([255, 256, *[65536, 2**31 - 1] * (form.bits > 16 and not form.is_float)])
    text = str(number / draft.pick([1, 2]) if form.is_float and draft.maybe(0.7) else number)
    return f"({text})" if number < 0 else text


def arithmetic(draft: Draft, depth: int) -> str:
    """On the indices in scope."""
    known = [*draft.scope.indices, *draft.scope.lanes * 2]
    if not known:
        return draft.scalar(0, 9)
    base = draft.pick(known)
    if not depth:
        return f"({base})"
    return _filled(
        draft.favoured(INDEX_FORMS, 0.5),
        a=lambda: arithmetic(draft, depth - 1) if depth > 1 else f"({base})",
        b=lambda: draft.scalar(-3, 9) if draft.maybe(0.15) else arithmetic(draft, 0),
        k=lambda: draft.pick([2, 2, 3, 4, 4, 5, 7, 8, 16, 32]),
        m=lambda: draft.pick([1, base.extent - 1, base.extent // 2, draft.random.randint(0, base.extent)]),
        n=lambda: base.extent,
    )


def index(draft: Draft, extent: int) -> str:
    choice = draft.random.random()
    if choice < 0.15 or extent == 1:
        return str(draft.random.randrange(extent))
    text = arithmetic(draft, draft.pick([0, 1, 1, 2]))
    return f"{text} % {extent}" if choice < 0.85 else f"T.max(T.min({text}, {extent - 1}), 0)"


def permuted(draft: Draft, of: Index) -> str:
    last, shift = of.extent - 1, draft.random.randint(1, of.extent)
    forms = [f"{last} - {of}", f"({of} + {shift}) % {of.extent}", f"({of} * 5 + {shift}) % {of.extent}"]
    return draft.pick(forms + [f"{of} ^ 1"] * (of.extent % 2 == 0))


def indices_for(draft: Draft, tile: Tile) -> list[str]:
    """Mostly a loop's own index, where it has that extent."""
    own, made = 0.97 if tile.scope == "fragment" else 0.7, []
    unused = [*draft.scope.lanes, *reversed(draft.scope.indices)]
    for extent in tile.shape:
        fitting = next((each for each in unused if each.extent == extent), None)
        if fitting and draft.maybe(own):
            made.append(str(fitting))
            unused = [each for each in unused if each != fitting]
        else:
            made.append(permuted(draft, fitting) if fitting and draft.maybe(0.5) else index(draft, extent))
    return made


def _can_read(draft: Draft, tile: Tile) -> bool:
    if tile.scope != "fragment":
        return True
    extents = [each.extent for each in draft.scope.lanes] if draft.scope.is_parallel else []
    return all(each in extents for each in tile.shape) or draft.maybe(0.04)


def _leaf(draft: Draft, dtype: str) -> tuple[str, str]:
    """And its own dtype."""
    choice, readable = draft.random.random(), [each for each in draft.text.tiles if _can_read(draft, each)]
    if choice < 0.2 and draft.scope.names:
        return draft.pick(draft.scope.names)
    if choice < 0.7 and readable:
        tile = draft.pick(readable)
    elif choice < 0.85 or len(draft.text.parameters) > 12:
        return arithmetic(draft, draft.pick([0, 1, 2])), "int32"
    else:
        shape = tuple(each.extent for each in draft.scope.lanes) or tiles.any_shape(draft)
        tile = draft.source(shape, dtype if draft.maybe(0.7) else draft.pick(draft.style.dtypes))
    return tile.at(indices_for(draft, tile)), tile.dtype


def number(draft: Draft, dtype: str, depth: int = 2) -> str:
    """Of the working type of `dtype`, and no bare literal."""
    dtype = working_type(dtype)
    if not depth or draft.maybe(0.25):
        text, own = _leaf(draft, dtype)
        return text if own == dtype else _cast(text, own, dtype)
    is_literal_first = draft.maybe(0.1)

    def operand(may_be_literal: bool) -> str:
        if may_be_literal and draft.maybe(0.5):
            return literal(draft, dtype)
        return number(draft, dtype, depth - 1)

    template = draft.favoured(OPERATORS[FORMATS[dtype].kind], 0.5)
    return _filled(
        template,
        a=lambda: operand(is_literal_first and "{b}" in template),
        b=lambda: operand(not is_literal_first),
        t=lambda: operand(False),
        u=lambda: operand(False),
        c=lambda: condition(draft, depth - 1),
        k=lambda: draft.random.randint(1, 5),
        power=lambda: draft.pick(["2", "4.0", "0.5", "-2"]),
        divisor=lambda: draft.pick([2, 3, 4, 7, 8, *[-3, -4] * FORMATS[dtype].signed]),
    )


def _cast(text: str, source: str, dtype: str) -> str:
    # CUDA has few conversions of the narrow floats.
    if (source.startswith("float8") or {source, dtype} == {"float16", "bfloat16"}) and dtype != "float32":
        text = f'T.cast({text}, "float32")'
    return f'T.cast({text}, "{dtype}")'


def condition(draft: Draft, depth: int = 1) -> str:
    if depth and draft.maybe(0.2):
        return _filled(draft.favoured(CONNECTIVES, 0.7), a=lambda: condition(draft, 0), b=lambda: condition(draft, 0))
    sign, known = draft.favoured(COMPARISONS, 0.8), [*draft.scope.indices, *draft.scope.lanes]
    if known and draft.maybe(0.5):
        bound = draft.random.randrange(draft.pick(known).extent) if draft.maybe(0.7) else arithmetic(draft, 1)
        return f"({arithmetic(draft, draft.pick([0, 0, 1, 2]))} {sign} {bound})"
    dtype = working_type(draft.pick(draft.style.dtypes))
    other = literal(draft, dtype) if draft.maybe(0.7) else number(draft, dtype, 0)
    return f"({number(draft, dtype, min(depth, 1))} {sign} {other})"


def joined(parts: Sequence[object]) -> str:
    return ", ".join(map(str, parts))
