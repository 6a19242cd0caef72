"""What the fork server imports. Nothing that a cache key covers, since a worker could not tell that it has changed."""

import contextlib
import os
import signal

signal.signal(signal.SIGINT, signal.SIG_IGN)
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A failure shows again, and is reported, in the first worker that needs them.
with contextlib.suppress(Exception):
    import ml_dtypes  # noqa: F401
    import torch  # noqa: F401
