"""Writes harness/ptx/tables from this machine's GPU. With --check, compares the simulator with the GPU instead."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import click
import numpy as np

from harness.core.records import Launch, Pointer
from harness.numerics import Array, codes, widen
from harness.ptx import approximate
from harness.ptx.approximate import LOGARITHM_POINT, POINT, SEGMENT_BITS
from harness.ptx.opcodes import Inexact, Type, semantics_of, split
from harness.run import cuda

# Takes an opcode and the bit patterns of its sources, and gives those of its results.
Device = Callable[..., Array]

HALF_FORMS = ["ex2.approx.f16", "ex2.approx.ftz.bf16", "tanh.approx.f16", "tanh.approx.bf16"]
_SINGLE = "rcp.approx rsqrt.approx sqrt.approx ex2.approx lg2.approx sin.approx cos.approx div.approx div.full"
FORMS = [
    *(f"{name}{ftz}.f32" for name in _SINGLE.split() for ftz in ("", ".ftz")),
    "tanh.approx.f32",
    *(f"{form}{pair}" for form in HALF_FORMS for pair in ("", "x2")),
    "rcp.approx.ftz.f64",
    "rsqrt.approx.ftz.f64",
    "rsqrt.approx.f64",
]
_BLOCK = 256
_KERNEL = """\
.version 8.0
.target {target}
.address_size 64
.visible .entry probe(.param .u64 first, .param .u64 second)
{{
    .reg .u32 block, thread, index;
    .reg .u64 p, q;
    .reg .b{bits} a, b, result;
    mov.u32 block, %ctaid.x;
    mov.u32 thread, %tid.x;
    mad.lo.u32 index, block, {block}, thread;
    ld.param.u64 p, [first];
    ld.param.u64 q, [second];
    mad.wide.u32 p, index, {size}, p;
    mad.wide.u32 q, index, {size}, q;
    ld.b{bits} a, [p];
    ld.b{bits} b, [q];
    {form} result, {sources};
    st.b{bits} [p], result;
    ret;
}}
"""


def kernel_text(form: str) -> str:
    op = split(form)
    target, sources = "sm_90" if "bf16" in form else "sm_80", "a, b" if op.name == "div" else "a"
    bits = op.type.bits
    return _KERNEL.format(target=target, bits=bits, size=bits // 8, block=_BLOCK, form=form, sources=sources)


def on_gpu(form: str, *sources: Array) -> Array:
    count = len(sources[0])
    blocks = -(-count // _BLOCK)
    memory = np.zeros((len(sources), blocks * _BLOCK), sources[0].dtype)
    memory[:, :count] = sources
    kernel = cuda.function(cuda.load_ptx(kernel_text(form)), "probe")
    plan = Launch(0, (Pointer(0), Pointer(0, memory[:-1].nbytes)), grid=(blocks, 1, 1), block=(_BLOCK, 1, 1))
    with cuda.mirrored(memory.reshape(-1).view(np.uint8)) as base:
        cuda.launch(kernel, plan, [base])
    return memory[0, :count]


@dataclass(frozen=True)
class Bounds:
    """At each position the unit's sum, before it is cut, is in [low, high). They count multiples of 2^-POINT."""

    position: Array
    low: Array
    high: Array

    def __getitem__(self, which: slice | Array) -> "Bounds":
        return Bounds(self.position[which], self.low[which], self.high[which])


def _joined(parts: list[Bounds]) -> Bounds:
    return Bounds(
        np.concatenate([each.position for each in parts]),
        np.concatenate([each.low for each in parts]),
        np.concatenate([each.high for each in parts]),
    )


def _binade(exponent: int) -> Array:
    return (np.arange(1 << 23, dtype=np.uint32) + (127 + exponent << 23)).view(np.float32)


def _bounds(position: Array, results: Array, point: int = POINT) -> Bounds:
    size = np.abs(results.view(np.float32))
    low = (widen(size) * 2.0**POINT).astype(np.int64)
    step = np.maximum(widen(np.spacing(size)), 2.0**-point)
    return Bounds(position, low, low + (step * 2.0**POINT).astype(np.int64))


def _observations(device: Device) -> Iterator[tuple[str, Bounds]]:
    def results(name: str, exponent: int) -> Array:
        return device("tanh.approx.f32" if name == "tanh" else f"{name}.approx.ftz.f32", codes(_binade(exponent)))

    fraction = np.arange(1 << 23)
    # rcp, rsqrt and lg2 of 1 bypass the table, so their first result says nothing about it.
    yield "rcp", _bounds(fraction << 1, results("rcp", 0))[1:]
    yield "rsqrt", _joined([_bounds(e << 23 | fraction, results("rsqrt", e)) for e in (0, 1)])[1:]
    yield "sqrt", _joined([_bounds(e << 23 | fraction, results("sqrt", e)) for e in (0, 1)])
    yield "ex2", _bounds(fraction, results("ex2", 0).view(np.float32) / 2)

    # Results near zero show the most bits: those of the first segments above 1, and of the last ones below it.
    above, below = (_bounds(fraction, results("lg2", e), LOGARITHM_POINT) for e in (0, -1))
    yield "lg2", _joined([above[1:], Bounds(fraction, 2**POINT - below.high, 2**POINT - below.low)])

    parts = [_bounds(approximate.sine_position(widen(_binade(e)))[0], results("sin", e)) for e in (0, 1)]
    yield "sin", _joined(parts)

    parts = []
    for e in approximate.TANH_EXPONENTS:
        # tanh never reads the last two bits.
        parts.append(_bounds(approximate.tanh_position(widen(_binade(e)[::4])), results("tanh", e)[::4]))
    yield "tanh", _joined(parts)


def _quadratic_within(bounds: Bounds) -> tuple[int, int, int] | None:
    """The hardware's coefficients are short, so the coarsest rounding of a least-squares fit that works finds them."""
    x = bounds.position & (1 << SEGMENT_BITS) - 1
    square = approximate.squares()[x]
    terms = np.stack([np.ones_like(x), x, square], axis=1)
    fitted = np.linalg.lstsq(terms, (bounds.low + bounds.high) / 2 - bounds.low[0])[0]
    for step in (16, 8, 4, 2, 1):
        linear, quadratic = (round(each / step) * step for each in fitted[1:])
        rest = linear * x + quadratic * square
        least, most = int((bounds.low - rest).max()), int((bounds.high - rest).min()) - 1
        if least <= most:
            roundest = next(most >> bit << bit for bit in range(POINT + 1, -1, -1) if most >> bit << bit >= least)
            return roundest, linear, quadratic
    return None


def _coefficients(name: str, bounds: Bounds) -> Array:
    segments = (bounds.position >> SEGMENT_BITS).astype(np.uint8)
    members = np.split(np.argsort(segments, kind="stable"), np.cumsum(np.bincount(segments))[:-1])
    found = [_quadratic_within(bounds[each]) for each in members]
    if None in found:
        raise click.ClickException(f"no quadratic gives this GPU's results in segment {found.index(None)} of {name}")
    return np.array(found, "<i8").T.copy()


def tables(device: Device) -> dict[str, Array]:
    made = {name: _coefficients(name, bounds) for name, bounds in _observations(device)}
    for form in HALF_FORMS:
        op = split(form)
        made[f"{op.name}.{op.type.name}"] = device(form, np.arange(1 << 16, dtype=np.uint16))
    return made


def _edges(kind: Type) -> Array:
    """Each power of two from zero to infinity, and the small whole numbers, with their neighbours and either sign."""
    info = np.finfo(kind.dtype)
    powers = np.ldexp(1.0, np.arange(info.minexp - info.nmant, info.maxexp))
    centres = codes(np.concatenate([powers, np.arange(160), [np.inf, np.nan]]).astype(kind.dtype))
    near = np.concatenate([centres - 1, centres, centres + 1])
    return np.concatenate([near, near ^ 1 << kind.bits - 1])


def sample(form: str) -> list[Array]:
    op = split(form)
    kind, stream = op.type, np.random.PCG64(1)
    if kind.bits // kind.lanes == 16:
        every = np.arange(1 << 16, dtype=f"u{kind.bits // 8}")
        return [every if kind.lanes == 1 else every << 16 | every * 40503 & 0xFFFF]
    edges, count = _edges(kind), 1 << (20 if kind.bits == 32 else 18)

    def drawn() -> Array:
        # NumPy promises a stable raw stream, but not stable distributions.
        anything = stream.random_raw(count).astype(edges.dtype)
        moderate = stream.random_raw(count).view(np.int64) * 2.0 ** (np.arange(count) % 32 - 85)
        return np.concatenate([anything, codes(moderate.astype(kind.dtype))])

    if op.name != "div":
        return [np.concatenate([drawn(), edges])]
    # A stride that is prime to the six runs of `edges` keeps some of each.
    dividends, divisors = np.meshgrid(edges[::5], edges)
    return [np.concatenate([drawn(), dividends.ravel()]), np.concatenate([drawn(), divisors.ravel()])]


def simulated(form: str, *sources: Array) -> Inexact:
    op = split(form)
    shape = (-1, 2) if op.type.lanes == 2 else (-1,)
    result = semantics_of(op).function(op, *(each.view(op.type.dtype).reshape(shape) for each in sources))
    if isinstance(result, Inexact):
        return Inexact(codes(result.values), result.mask)
    return Inexact(result.reshape(-1).view(sources[0].dtype), np.zeros(len(sources[0]), bool))


def agrees(device: Device, form: str) -> bool:
    sources = sample(form)
    expected, got = device(form, *sources), simulated(form, *sources)
    differs = expected != got.values
    wrong = np.flatnonzero(differs & ~got.mask)
    click.echo(
        f"{form:24}{len(expected):9} compared, {len(wrong)} differ, "
        f"{got.mask.mean():.4%} marked inexact ({(differs & got.mask).sum()} of those differ)"
    )
    for i in wrong[:5]:
        inputs = ", ".join(f"{each[i]:#x}" for each in sources)
        click.echo(f"    {inputs}: the GPU gives {expected[i]:#x}, the simulator {got.values[i]:#x}")
    return len(wrong) == 0


@click.command(help=__doc__)
@click.option(
    "--check", is_flag=True, help="Write nothing, and exit with 1 if a result that claims to be exact differs."
)
def main(check: bool) -> None:
    if check:
        failed = [form for form in FORMS if not agrees(on_gpu, form)]
        raise SystemExit(1 if failed else 0)
    for name, table in tables(on_gpu).items():
        np.save(approximate.TABLES / f"{name}.npy", table)
        click.echo(f"wrote {name}.npy")


if __name__ == "__main__":
    main()
