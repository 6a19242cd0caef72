"""Seeds the global generators from a name, so that a test's inputs do not depend on the tests before it."""

import random
import sys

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


def follow_torch() -> None:
    """A test may be the first to import it."""
    wrapt.register_post_import_hook(lambda torch: torch.manual_seed(_seed), "torch")
