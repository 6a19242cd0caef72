"""The ways in which a simulation ends without a result."""

from harness.core.errors import UncheckedError
from harness.core.records import Hazard

TOO_SLOW = "it runs past its time limit (the ini option golden_timeout)"


class UnmodelledError(UncheckedError):
    """The simulator would have to guess."""


class HazardError(Exception):
    """The kernel is at fault, whatever a run on hardware happens to give."""

    def __init__(self, kind: Hazard, *lines: str) -> None:
        super().__init__("\n".join(lines))
        self.kind = kind


def malformed(what: str) -> UnmodelledError:
    return UnmodelledError(f"its PTX has an unknown form of {what}")
