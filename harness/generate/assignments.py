"""The ways in which one thread or one iteration comes to give an element its value."""

from collections.abc import Callable

from harness.generate import tiles
from harness.generate.draft import Draft, Index, need
from harness.generate.expressions import arithmetic, condition, index, literal, number, working_type

Assignment = Callable[[Draft, str, str], None]
ASSIGNMENTS: dict[Assignment, float] = {}


def _assignment(weight: float) -> Callable[[Assignment], Assignment]:
    def register(function: Assignment) -> Assignment:
        ASSIGNMENTS[function] = weight
        return function

    return register


def assign(draft: Draft, target: str, dtype: str) -> None:
    """It may also leave the element as it is."""
    is_deep = draft.scope.depth > 4 or len(draft.scope.names) > 2
    (_plain if is_deep or draft.maybe(0.3) else draft.favoured(ASSIGNMENTS, 0.4))(draft, target, dtype)


def _value(draft: Draft, dtype: str) -> str:
    return literal(draft, working_type(dtype)) if draft.maybe(0.3) else number(draft, dtype, 1)


def _bind(draft: Draft, dtype: str, text: str, stem: str = "x") -> str:
    draft.line(f"{(name := draft.name(stem))} = {text}")
    draft.scope.names += ((name, working_type(dtype)),) * 2
    return name


def _variable(draft: Draft, dtype: str) -> str:
    start = _value(draft, dtype)
    if draft.maybe(0.5):
        return _bind(draft, dtype, f'T.alloc_var("{working_type(dtype)}", init={start})', "v")
    name = _bind(draft, dtype, f'T.alloc_var("{working_type(dtype)}")', "v")
    draft.line(f"{name} = {start}")
    return name


def _plain(draft: Draft, target: str, dtype: str) -> None:
    draft.line(f"{target} = {number(draft, dtype)}")


@_assignment(2)
def in_place(draft: Draft, target: str, dtype: str) -> None:
    need(dtype == working_type(dtype))
    draft.line(f"{target} {draft.pick(['+=', '+=', '-=', '*='])} {_value(draft, dtype)}")


@_assignment(1)
def of_another_type(draft: Draft, target: str, _dtype: str) -> None:
    draft.line(f"{target} = {number(draft, draft.pick(['int32', 'float32']))}")


@_assignment(3)
def under_a_condition(draft: Draft, target: str, dtype: str) -> None:
    for head in [f"if {condition(draft)}:", "else:"][: draft.pick([1, 2])]:
        with draft.block(head):
            assign(draft, target, dtype)


@_assignment(1)
def under_one_condition_twice(draft: Draft, target: str, dtype: str) -> None:
    need(dtype == working_type(dtype))
    test = f"{target} > {literal(draft, dtype)}" if draft.maybe(0.6) else condition(draft)
    for _ in range(2):
        with draft.block(f"if {test}:"):
            draft.line(f"{target} = {_value(draft, dtype)}")


@_assignment(2)
def through_a_name(draft: Draft, target: str, dtype: str) -> None:
    is_kept = draft.maybe(0.3) and dtype == working_type(dtype)
    name = _bind(draft, dtype, target if is_kept else number(draft, dtype))
    if draft.maybe(0.3):
        draft.line(f"{name} = {number(draft, dtype)}")
    assign(draft, target, dtype)
    if is_kept or draft.maybe(0.5):
        draft.line(f"{target} = {name} + {number(draft, dtype, 0)}")


@_assignment(1)
def through_an_index(draft: Draft, target: str, dtype: str) -> None:
    extent = draft.pick([draft.style.rows, draft.style.columns])
    draft.line(f"{(name := draft.name('at'))} = {index(draft, extent)}")
    draft.scope.indices += (Index(name, extent),) * 2
    assign(draft, target, dtype)


@_assignment(2)
def chosen_under_a_condition(draft: Draft, target: str, dtype: str) -> None:
    # TileLang refuses most names that a branch binds again, and takes all variables.
    name = _variable(draft, dtype) if draft.maybe(0.8) else _bind(draft, dtype, _value(draft, dtype))
    for head in [f"if {condition(draft)}:", "else:"][: draft.pick([1, 1, 2])]:
        with draft.block(head):
            draft.line(f"{name} = {literal(draft, working_type(dtype)) if draft.maybe(0.5) else _value(draft, dtype)}")
    draft.line(f"{target} = {name}")


@_assignment(3)
def accumulated(draft: Draft, target: str, dtype: str) -> None:
    name, turn = _variable(draft, dtype), Index(draft.name("k"), draft.pick([2, 3, 4, 5, 8]))
    bound = f"{arithmetic(draft, 1)} % {turn.extent + 1}" if draft.maybe(0.3) else turn.extent
    kind = "T.serial" if isinstance(bound, str) else draft.pick(["T.serial", "T.serial", "T.unroll"])
    with draft.block(f"for {turn} in {kind}({bound}):", indices=(*draft.scope.indices, turn, turn)):
        if draft.maybe(0.3):
            with draft.block(f"if {condition(draft)}:"):
                draft.line(draft.pick(["break", "continue"]))
        operand = number(draft, dtype, 1)
        draft.line(draft.pick([f"{name} += {operand}", f"{name} = T.max({name}, {operand})"]))
    draft.line(f"{target} = {name}")


@_assignment(1)
def counted_by_while(draft: Draft, target: str, dtype: str) -> None:
    name, count = _variable(draft, dtype), draft.name("v")
    draft.line(f'{count} = T.alloc_var("int32", init=0)')
    with draft.block(f"while {count} < {index(draft, 5)}:", indices=(*draft.scope.indices, Index(count, 5))):
        draft.line(f"{name} += {number(draft, dtype, 1)}")
        draft.line(f"{count} += {draft.pick([1, 2])}")
    draft.line(f"{target} = {name}")


@_assignment(1.5)
def through_an_array(draft: Draft, target: str, dtype: str) -> None:
    name, turn = draft.name("l"), Index(draft.name("k"), draft.pick([2, 3, 4, 8]))
    draft.line(f'{name} = T.alloc_local(({turn.extent},), "{working_type(dtype)}")')
    kind = draft.pick(["T.serial", "T.unroll", *["T.vectorized"] * (not draft.scope.is_parallel)])
    with draft.block(f"for {turn} in {kind}({turn.extent}):", indices=(*draft.scope.indices, turn, turn)):
        draft.line(f"{name}[{turn}] = {number(draft, dtype, 1)}")
    # TileLang refuses the index of a Parallel loop here.
    last = turn.extent - 1 if draft.scope.is_parallel else index(draft, turn.extent)
    draft.line(f"{target} = {name}[{draft.random.randrange(turn.extent)}] + {name}[{last}]")


@_assignment(2)
def by_a_vote(draft: Draft, target: str, dtype: str) -> None:
    voters = draft.pick(tiles.existing(draft, scopes=["shared", "global"]))
    need(not voters.dtype.startswith("float8"))
    *leading, last = voters.shape
    length = draft.pick([last, last, min(last, 4), min(last, 2)])
    row = voters.within([*(index(draft, each) for each in leading), (str(draft.pick([0, last - length])), length)])
    vote = f"T.{draft.pick(['any', 'all'])}_of({row})"
    draft.line(f"{target} = T.if_then_else({vote}, {number(draft, dtype, 0)}, {literal(draft, working_type(dtype))})")


@_assignment(3)
def across_a_warp(draft: Draft, target: str, dtype: str) -> None:
    need(not draft.scope.is_parallel and not draft.style.is_for_cpu)
    reduction, shuffle = draft.pick(["sum", "max", "min"]), draft.pick(["xor", "down", "up", "sync"])
    ways = [
        lambda: f"T.warp_reduce_{reduction}({number(draft, dtype, 1)})",
        lambda: f"T.shfl_{shuffle}({number(draft, dtype, 1)}, {draft.pick([1, 2, 5, 16])})",
        lambda: f"T.{draft.pick(['any_sync', 'all_sync', 'syncthreads_count'])}({condition(draft)})",
        lambda: f"T.ballot_sync({condition(draft)}) >> {draft.pick([0, 13, 19])} & 15",
    ]
    draft.line(f"{target} = {draft.pick(ways)()}")
