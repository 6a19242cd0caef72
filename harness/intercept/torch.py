"""What interception does to torch. Importing this module imports torch."""

from harness.backends.patches import watch
from harness.intercept import memory, repeatable, stand_in, stand_in_ops
from harness.intercept.calls import current


def install() -> None:
    with watch.trusting():
        if current().is_repeatable:
            repeatable.install()
        memory.note_addresses()
        if current().stands_in:
            stand_in.install()
            stand_in_ops.install()
