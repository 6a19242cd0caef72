"""Seeds the global generators from a name, so that a test's inputs do not depend on the tests before it."""

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np
import wrapt

from harness.core import digest

_seed = 0


def seed(*name: object) -> None:
    global _seed
    random.seed(_seed := int(digest(*name), 16) >> 32)
    np.random.seed(_seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(_seed)


@contextlib.contextmanager
def apart(*name: object) -> Iterator[None]:
    """Seeds what runs within, and then lets the generators go on as if it had not run."""
    global _seed
    torch, before = sys.modules.get("torch"), (_seed, random.getstate(), np.random.get_state())
    host = (torch.initial_seed(), torch.get_rng_state()) if torch else (_seed, None)
    gpus = torch.cuda.default_generators if torch and torch.cuda.is_initialized() else ()
    states = [(each, each.get_state(), each.get_offset()) for each in gpus]
    seed(*name)
    try:
        yield
    finally:
        _seed = before[0]
        random.setstate(before[1])
        np.random.set_state(before[2])
        if torch := sys.modules.get("torch"):
            torch.manual_seed(host[0])
            if host[1] is not None:
                torch.set_rng_state(host[1])
        for generator, state, offset in states:
            generator.set_state(state)
            generator.set_offset(offset)


def follow_torch() -> None:
    """A test may be the first to import it."""
    wrapt.register_post_import_hook(lambda torch: torch.manual_seed(_seed), "torch")
