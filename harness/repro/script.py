"""Writes a standalone script that shows what is wrong in one cell."""

import base64
import math
import textwrap
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from harness import backends
from harness.backends.base import Request, Slot, Toolchain
from harness.core import Buffer, Cell, Outcome, Result
from harness.core.buffers import packed
from harness.core.errors import GoldenError, UncheckedError
from harness.explain import wording
from harness.judge.examine import Examiner
from harness.judge.verdict import Judgement
from harness.numerics import Array, codes, format_of
from harness.repro.extract import Extractor
from harness.session import jobs
from harness.session.checking import judgement_of, nothing_to_judge
from harness.session.isolation import Watcher
from harness.session.session import Session

_SHOWN = 6
_LISTED = 96
_RESERVED = {"np", "base64", "zlib", "buffer", "arguments", "outputs", "run"}


@dataclass(frozen=True)
class _Finding:
    """The elements of one output that show the fault. `values` are inputs that suffice, one array for each."""

    variant: str
    title: str
    output: int = 0
    positions: Array | None = None
    expected: Array | None = None
    values: list[Any] | None = None


def script_for(cell: Cell, variant: str | None, session: Session) -> str:
    (result,) = session.results([cell])
    finding = nothing_to_judge(result) or session.workers.with_references(_first_finding, [(cell, result, variant)])[0]
    if isinstance(finding, Outcome):
        raise GoldenError(f"{cell.id} is {finding.kind}: {finding.detail}")
    pool = session.workers.pool("building", 1)
    pool.submit(None, jobs.with_kernel, cell.origin, cell.target, _render, finding)
    ((_, script),) = pool.replies.finished()
    if isinstance(script, Outcome):
        raise GoldenError(script.detail)
    return str(script)


def _first_finding(cell: Cell, result: Result, variant: str | None) -> _Finding:
    """Where nothing is wrong, the script still runs the kernel."""
    names = [variant] if variant else list(cell.variants)
    outcome = result.outcomes[names[0]]
    plain = _Finding(names[0], outcome.detail if outcome.kind == "unchecked" else "it is right and unchanged")
    try:
        judgement = judgement_of(cell, result, jobs.context.store.case(cell.folder), jobs.context.blobs.get_tensors)
    except UncheckedError as reason:
        return _Finding(names[0], str(reason))
    with_values = [name for name in names if result.outcomes[name].kind != "unchecked"]
    return next(filter(None, (_find(judgement, name) for name in with_values)), plain)


def _find(judgement: Judgement, variant: str) -> _Finding | None:
    """Faults excuse nothing here: a known one is what people want to report."""
    outcome, examiner = judgement.result.outcomes[variant], judgement.examiner
    if outcome.bits is None or (outcome.kind == "unstable" and examiner.is_bitwise):
        return _Finding(variant, f"{outcome.kind}: {'; '.join(outcome.detail.splitlines())}")
    outputs = examiner.outputs(outcome.bits)
    masks, expected = examiner.rejected(outcome.bits), examiner.right(outputs)
    own = judgement.stored.own
    old = own and own.entry.inputs == examiner.cell.inputs.digest and own.entry.compared.get(variant, (0, None))[1]
    is_right = not any(mask.any() for mask in masks or ())
    if old and is_right and not judgement.result.is_modelled and examiner.if_whole(old):
        expected = examiner.outputs(old)
        masks = [codes(a) != codes(b) for a, b in zip(outputs, expected, strict=True)]
    for index, (mask, wanted) in enumerate(zip(masks or (), expected or (), strict=True)):
        if (wrong := np.flatnonzero(mask)).size:
            positions = wrong[np.unique(np.linspace(0, wrong.size - 1, _SHOWN).astype(int))]
            title = f"{wrong.size:,} of {mask.size:,} elements differ from what is expected"
            values = _few_inputs(examiner, index, positions, outputs)
            return _Finding(variant, title, index, positions, wanted.reshape(-1)[positions], values)
    return None


def _few_inputs(examiner: Examiner, index: int, positions: Array, outputs: list[Array]) -> list[Any] | None:
    """The inputs at those positions, if the reference shows that the others do not matter."""
    values, right = examiner.frame.values, examiner.right(outputs)
    arrays = [each for each in values if isinstance(each, np.ndarray)]
    if right is None or any(each.shape != outputs[index].shape or format_of(each).bits < 8 for each in arrays):
        return None

    def thinned(array: Array) -> Array:
        kept = np.full(array.size, array.reshape(-1)[positions[0]], array.dtype)
        kept[positions] = array.reshape(-1)[positions]
        return kept.reshape(array.shape)

    thin = [thinned(each) if isinstance(each, np.ndarray) else each for each in values]
    again = examiner.cell.expected(examiner.policy, thin)
    before = examiner.cell.expected(examiner.policy, values)
    assert again is not None and before is not None
    is_elementwise = (codes(again[index]) == codes(before[index])).reshape(-1)[positions].all()
    few = [each.reshape(-1)[positions] if isinstance(each, np.ndarray) else each for each in values]
    return few if is_elementwise else None


def _render(watcher: Watcher, toolchain: Toolchain, finding: _Finding) -> str:
    cell, extractor = watcher.cell, Extractor(_RESERVED)
    recipe = backends.get(cell.target.backend).recipe(Request.of(cell, finding.variant), extractor.expression)
    given = [position for position, each in enumerate(cell.inputs.arguments) if not each.is_made]

    def argument(slot: Any) -> str:
        if not isinstance(slot, Slot):
            return extractor.expression(slot)
        buffer = recipe.buffers[slot.buffer]
        source = None if buffer.source is None else given.index(buffer.source)
        few = None if source is None or finding.values is None or buffer.strides else finding.values[source]
        return _buffer_call(buffer, None if source is None else cell.inputs.values[source], few, finding.positions)

    arguments = [argument(each) for each in recipe.arguments]
    slots = {index: each.buffer for index, each in enumerate(recipe.arguments) if isinstance(each, Slot)}
    written = [index for index, slot in slots.items() if recipe.buffers[slot].role in ("out", "inout")]
    shown = []
    for row, position in enumerate([] if finding.positions is None else finding.positions.tolist()):
        operands = [wording.with_bits(each, row) for each in finding.values or () if isinstance(each, np.ndarray)]
        assert finding.expected is not None
        label = f"input {', '.join(operands)}" if operands else f"element {position}"
        text = f"{label}: expected {wording.with_bits(finding.expected, row)}"
        shown.append((position, int(codes(finding.expected)[row]), text))
    versions = ", ".join(f"{package} {version}" for package, version in toolchain.versions.items())
    text = Path(__file__).with_suffix(".py.jinja").read_text()
    template: jinja2.Template = jinja2.Template(text, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    title = f"{cell.name} {finding.variant}: {finding.title}", f"Seen with {versions}."
    imports = {"import numpy as np", "import torch", *extractor.imports, *recipe.imports}
    if any("base64" in each for each in arguments):
        imports |= {"import base64", "import zlib"}
    return template.render(
        title=[" ".join(each.split()) for each in title],
        imports=sorted(imports),
        definitions=extractor.definitions,
        device="cuda" if cell.target.is_gpu else "cpu",
        arguments=arguments,
        run=recipe.run,
        written=written,
        output=finding.output,
        is_packed=finding.expected is not None and format_of(finding.expected).bits == 4,
        shown=shown,
    )


def _buffer_call(buffer: Buffer, values: Array | None, few: Array | None, positions: Array | None) -> str:
    form, shape = format_of(buffer.dtype), list(buffer.shape)
    # torch has no such dtypes, so they are passed as bytes.
    dtype = {"float4_e2m1fn": "float4_e2m1fn_x2", "int4": "int8", "float8_e5m3fnu": "uint8"}.get(
        form.name, form.name if form.bits >= 8 else "uint8"
    )
    if form.bits < 8:
        shape[-1] = shape[-1] * form.bits // 8
    start = f"buffer({shape}, torch.{dtype}" + (f", strides={list(buffer.strides)}" if buffer.strides else "")
    if values is None:
        return start + ")"
    if few is not None and positions is not None:
        places = (positions % math.prod(shape)).tolist()
        items = [f"{at}: {code:#x}" for at, code in zip(places, codes(few).tolist(), strict=True)]
        return f"{start}, {{{', '.join(items)}}})"
    raw = packed(buffer, values)
    if values.size <= _LISTED and form.bits >= 8 and not buffer.strides:
        return f"{start}, [{', '.join(map(hex, codes(values).reshape(-1).tolist()))}])"
    text = "\n".join(
        f'        "{line}"' for line in textwrap.wrap(base64.b64encode(zlib.compress(raw.tobytes(), 9)).decode(), 100)
    )
    return f"{start}, raw=zlib.decompress(base64.b64decode(\n{text}\n    )))"
