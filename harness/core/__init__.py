"""The records through which the stages meet. Errors and helpers stay in their modules."""

from harness.core.blobs import Blobs
from harness.core.cell import Cell, Origin
from harness.core.evidence import Evidence
from harness.core.golden import Entry, Golden, Provenance, Recorded
from harness.core.inputs import Input, Inputs
from harness.core.points import Point
from harness.core.records import Buffer, Launch, Native, Outcome, Plan, Program, Record, Result, Task, digest
from harness.core.rows import Plot, Row, Run, Verdict
from harness.core.rules import Fault, Policy, Rule
from harness.core.settings import Settings
from harness.core.targets import Target
from harness.core.tensors import Tensors
