"""The ways to make a kernel plainer. An edit may break it, so each result is held to the sequential meaning again."""

import ast
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from harness.generate.kernel import ODDITIES, GeneratedKernel, Parameter
from harness.numerics import FORMATS
from harness.sequential import PAST_THE_END, Meaning, UndefinedError, as_grid

Place = tuple[type, int, int, int | None, int | None]
_PLAIN_LOOPS = dict.fromkeys(["T.Pipelined", "T.unroll", "T.vectorized"], "T.serial")
_NEEDED_KEYWORDS = "threads", "dim", "op"
_TILE = re.compile(r"(\w+) = T\.alloc_(?:shared|fragment|local)\((\(.*?\)), .(\w+)")


@dataclass(frozen=True)
class Edit:
    """It puts `new` in each of the `places`, or with none for the word `old` throughout.

    Where `new` is one of ODDITIES, it takes that from the parameter `old`. A tile that loses its allocation becomes
    a parameter.
    """

    old: str
    new: str
    places: tuple[Place, ...] = ()

    @property
    def key(self) -> tuple[str, str]:
        """It outlasts edits elsewhere."""
        return self.old, self.new


def place_of(node: Any) -> Place:
    return type(node), node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def deletion(nodes: Iterable[ast.stmt]) -> Edit:
    listed = sorted(nodes, key=lambda each: each.lineno)
    return Edit("\n".join(ast.unparse(each).partition("\n")[0] for each in listed), "", tuple(map(place_of, listed)))


def statements(tree: ast.AST) -> list[ast.stmt]:
    """Those inside `with T.Kernel`, in the order of the source."""
    return sorted((each for each in ast.walk(tree) if isinstance(each, ast.stmt)), key=lambda each: each.lineno)[2:]


class _Replacer(ast.NodeTransformer):
    def __init__(self, texts: dict[Place, str]) -> None:
        self._texts = texts

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.stmt | ast.expr) and (text := self._texts.get(place_of(node))) is not None:
            return ast.parse(text).body if isinstance(node, ast.stmt) else ast.parse(text, mode="eval").body
        self.generic_visit(node)
        if isinstance(node, ast.If) and node.orelse and not node.body:
            node.body = [ast.Pass()]
        return None if isinstance(node, ast.stmt) and getattr(node, "body", None) == [] else node


def _edited(kernel: GeneratedKernel, edits: Sequence[Edit]) -> GeneratedKernel:
    texts = {place: each.new for each in edits for place in each.places}
    tiles = _TILE.findall(kernel.body)
    kernel = replace(kernel, body=ast.unparse(_Replacer(texts).visit(ast.parse(kernel.body))))
    known = [each.name for each in kernel.parameters]
    undeclared = set(re.findall(r"\w+", kernel.body)).difference(known, _tiles(kernel))
    for tile, shape, dtype in tiles:
        for name in undeclared & {tile, _input_of(tile)}:
            added = Parameter(name, ast.literal_eval(shape), dtype, 0, 1 if dtype == "bool" else 3, len(known))
            kernel = replace(kernel, parameters=(*kernel.parameters, added))
    for edit in (each for each in edits if not each.places):
        kernel = _substituted(kernel, edit.old, edit.new)
    return kernel


def _tiles(kernel: GeneratedKernel) -> list[str]:
    return [name for name, *_ in _TILE.findall(kernel.body)]


def _input_of(tile: str) -> str:
    return f"{tile}_in"


def _substituted(kernel: GeneratedKernel, old: str, new: str) -> GeneratedKernel:
    if new in ODDITIES:
        plainer = (each.without(new) if each.name == old else each for each in kernel.parameters)
        return replace(kernel, parameters=tuple(plainer))

    def resized(shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(int(new) if str(extent) == old else extent for extent in shape)

    parameters = [
        replace(
            each.cut_to(resized(each.shape), resized(each.uncut_shape)),
            dtype=new if each.dtype == old else each.dtype,
            divisor=1 if each.dtype == old else each.divisor,
        )
        for each in kernel.parameters
    ]
    # The number of threads has an edit of its own.
    body = re.sub(rf"(?<![\w.])(?<!threads=){re.escape(old)}(?![\w.])", new, kernel.body)
    return GeneratedKernel(tuple(parameters), body, tuple(each for each in kernel.switches if each != old))


def _unused(tree: ast.AST) -> list[ast.stmt]:
    """Allocations, layouts and names that nothing else speaks of."""

    def declared(statement: ast.stmt) -> str | None:
        match statement:
            case ast.Assign([ast.Name(name)]) | ast.Expr(ast.Call(_, [ast.Dict([ast.Name(name)])])):
                return name
        return None

    mentions = [each.id for each in ast.walk(tree) if isinstance(each, ast.Name)]
    declarations = {each: name for each in statements(tree) if (name := declared(each))}
    return [each for each, name in declarations.items() if mentions.count(name) == [*declarations.values()].count(name)]


def _with_outputs(kernel: GeneratedKernel, names: Container[str]) -> GeneratedKernel:
    return replace(kernel, parameters=tuple(replace(each, is_output=each.name in names) for each in kernel.parameters))


def _leaves_a_whole_tensor(kernel: GeneratedKernel, meaning: Meaning) -> bool:
    """That has a meaning, but an edit that brings it about may trade one fault for another."""
    cut = {each.name for each in kernel.parameters if each.uncut_shape}
    leaving = (statement for statement, did in meaning.traits.items() if any(PAST_THE_END in each for each in did))
    return any(cut.isdisjoint(re.findall(r"\w+", ast.unparse(each))) for each in leaving)


def applied(kernel: GeneratedKernel, edits: Sequence[Edit]) -> GeneratedKernel | None:
    """A deletion takes along the statements that cannot do without it. None if nothing with a meaning is left."""
    kernel, may_delete = _edited(kernel, edits), any(each.places and not each.new for each in edits)
    try:
        compile(kernel.body, "", "exec")
    except SyntaxError:  # A `break` has lost its loop.
        return None
    while kernel.body:
        if unused := _unused(kernel.tree()):
            kernel = _edited(kernel, [deletion(unused)])
            continue
        words = set(re.findall(r"\w+", kernel.body))
        body = re.sub(r" as (b[xyz]):(?!.*\b\1\b)", ":", kernel.body, flags=re.DOTALL)
        kernel = replace(kernel, body=body, parameters=tuple(each for each in kernel.parameters if each.name in words))
        try:
            meaning = kernel.meaning()
        except UndefinedError as error:
            if not (may_delete and error.statement):
                return None
            kernel = _edited(kernel, [deletion([error.statement])])
            continue
        if _leaves_a_whole_tensor(kernel, meaning) or any(each.hides_an_odd_pitch for each in kernel.parameters):
            return None
        if not meaning.unread:
            return _with_outputs(kernel, meaning.outputs) if meaning.outputs else None
        # A race over what nobody reads is no fault.
        kernel, may_delete = _edited(kernel, [deletion(meaning.unread)]), True
    return None


def without_dead_code(kernel: GeneratedKernel) -> GeneratedKernel:
    """Without the statements that make no difference to the outputs."""
    outputs = kernel.meaning().outputs
    for position in reversed(range(len(statements(kernel.tree())))):
        for statement in statements(kernel.tree())[position : position + 1]:
            shorter = _edited(kernel, [deletion([statement])])
            try:
                left = shorter.meaning().outputs
            except UndefinedError:
                continue
            if left.keys() == outputs.keys() and all(np.array_equal(left[name], outputs[name]) for name in left):
                kernel = shorter
    return applied(kernel, []) or kernel


def one_output_each(kernel: GeneratedKernel) -> Iterator[GeneratedKernel]:
    outputs = {each.name for each in kernel.parameters if each.is_output}
    simple = [each for each in statements(kernel.tree()) if not hasattr(each, "body")]
    for kept in sorted(outputs):
        others = [each for each in simple if (outputs - {kept}) & set(re.findall(r"\w+", ast.unparse(each)))]
        if shorter := applied(kernel, [deletion(others)] if others else []):
            yield without_dead_code(shorter)


def edits_of(kernel: GeneratedKernel) -> Iterator[Edit]:
    """Those that may take most away come first."""
    tree = kernel.tree()
    listed, tiles = statements(tree), _tiles(kernel)
    for statement in reversed(listed):
        allocated = re.match(r"(\w+) = T\.alloc_", ast.unparse(statement))
        if not allocated or (allocated[1] in tiles and _is_used_by_element(allocated[1], tree)):
            yield deletion([statement])
    yield from (Edit("T.Kernel", each, (place_of(tree.body[0]),)) for each in _plainer_grids(tree.body[0]))
    for statement in listed:
        head = ast.unparse(statement).partition("\n")[0]
        yield from (Edit(head, each, (place_of(statement),)) for each in _bodies(statement))
    for statement in listed:
        if (tile := _computed(statement, tiles)) in tiles:
            yield Edit(ast.unparse(statement), f"T.copy({_input_of(tile)}, {tile})", (place_of(statement),))
    for old in (*kernel.switches, *(each for each in FORMATS if each not in ("int32", "float32"))):
        if old in kernel.switches or f"'{old}'" in kernel.body or any(each.dtype == old for each in kernel.parameters):
            yield Edit(old, "float32" if "float" in old else "int32")
    yield from (Edit(each.name, oddity) for each in kernel.parameters for oddity in each.oddities)
    nodes = [each for each in ast.walk(tree.body[0]) if isinstance(each, ast.expr)]
    for node in sorted(nodes, key=lambda each: -len(ast.unparse(each))):
        yield from (Edit(ast.unparse(node), each, (place_of(node),)) for each in _plainer(node))
    extents = {extent for each in kernel.parameters for extent in each.shape if extent > 4}
    yield from (Edit(str(each), str(max(2, each // by))) for by in (4, 2) for each in sorted(extents, reverse=True))


def _is_used_by_element(tile: str, tree: ast.AST) -> bool:
    """Then a global tensor can take its place. TileLang's operations on whole tiles depend on their scopes."""

    def uses(node: ast.AST) -> set[ast.AST]:
        names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
        return {each for each in names if each.id == tile and isinstance(each.ctx, ast.Load)}

    nodes = list(ast.walk(tree))
    indexed = {each.value for each in nodes if isinstance(each, ast.Subscript) and ":" not in ast.unparse(each.slice)}
    return uses(tree) <= indexed and not any(uses(each) for each in nodes if isinstance(each, ast.Expr))


def _computed(statement: ast.stmt, tiles: list[str]) -> str:
    """The tile that it fills from other tiles or by a loop. An input may do as well, and all before it then goes."""
    match statement:
        case ast.Expr(ast.Call(_, [source, *_, ast.Name(target)])):
            is_a_load = (
                ast.unparse(statement).startswith("T.copy") and ast.unparse(source).partition("[")[0] not in tiles
            )
            return "" if is_a_load else target
        case ast.For(_, ast.Call(ast.Attribute(_, "Parallel")), [*_, ast.Assign([ast.Subscript(ast.Name(target))])]):
            return target
    return ""


def _plainer_grids(launch: ast.stmt) -> Iterator[str]:
    """Without its Persistent loop, or without one of several axes."""
    if (grid := as_grid(launch)) is not launch:
        yield ast.unparse(grid)
        return
    match grid.items:
        case [ast.withitem(ast.Call(kernel, extents, options), ast.Tuple(names))]:
            for axis, name in enumerate(map(ast.unparse, names)):
                call = ast.Call(kernel, extents[:axis] + extents[axis + 1 :], options)
                others = ", ".join(map(ast.unparse, names[:axis] + names[axis + 1 :]))
                body = re.sub(rf"\b{name}\b", "0", ast.unparse(grid).partition("\n")[2])
                yield f"with {ast.unparse(call)} as ({others}):\n{body}"


def _bodies(statement: ast.stmt) -> Iterator[str]:
    """What a compound statement holds, to take its place."""
    text = "\n".join(map(ast.unparse, getattr(statement, "body", ())))
    match statement:
        case ast.For(counters, ast.Call(loop, bounds)) if ast.unparse(loop) not in ("T.Parallel", "T.Persistent"):
            first = ast.unparse(bounds[0]) if len(bounds) > 1 and isinstance(counters, ast.Name) else "0"
            yield re.sub(rf"\b({'|'.join(re.findall('[a-z][0-9]*', ast.unparse(counters)))})\b", first, text)
        case ast.If(_, _, other):
            yield from filter(None, [text, "\n".join(map(ast.unparse, other))])
        case ast.While() | ast.With():
            yield text


def _plainer(node: ast.expr) -> Iterator[str]:
    """A part of it, or a simpler thing of its kind."""
    match node:
        case ast.BinOp(left, _, right) | ast.IfExp(_, left, right) | ast.BoolOp(_, [left, right]):
            yield from (ast.unparse(each) for each in (left, right) if not isinstance(each, ast.Constant))
            yield "0" if isinstance(node, ast.BinOp) and not _loads(node) else "1"
        case ast.UnaryOp(_, operand) if not isinstance(operand, ast.Constant):
            yield ast.unparse(operand)
        case ast.Call(function, arguments, options):
            name = ast.unparse(function)
            if name == "T.Kernel":
                grid, threads = ", ".join(map(ast.unparse, arguments)), ast.literal_eval(options[0].value)
                yield from [f"T.Kernel(1, threads={threads})"] if len(arguments) == 1 and grid != "1" else []
                yield from [f"T.Kernel({grid}, threads=32)"] if threads > 32 else []
            elif name in _PLAIN_LOOPS:
                yield ast.unparse(ast.Call(ast.Name(_PLAIN_LOOPS[name]), arguments, []))
            elif name not in ("T.Parallel", "T.serial", "T.grid", "T.Persistent", "T.ws") and not name.startswith(
                "T.alloc"
            ):
                yield from (ast.unparse(each) for each in arguments if _is_number(each) and _gives_a_number(name))
            for option in (each for each in options if each.arg not in (*_NEEDED_KEYWORDS, "num_stages")):
                yield ast.unparse(ast.Call(function, arguments, [each for each in options if each is not option]))


def _loads(node: ast.expr) -> bool:
    return any(isinstance(each, ast.Subscript) for each in ast.walk(node))


def _is_number(node: ast.expr) -> bool:
    return not isinstance(node, ast.Constant | ast.Compare | ast.BoolOp | ast.Dict | ast.Lambda | ast.Tuple)


def _gives_a_number(function: str) -> bool:
    return not re.match(r"T\.(copy|fill|clear|reduce|cum|atomic|gemm|transp|finalize|reshape|view)|layout", function)
