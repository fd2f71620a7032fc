"""The outcome of one check."""

from sdu.schema import Record

# A value that lies exactly on a limit passes, however it was rounded to a float.
ROUNDING = 1e-9


class Check(Record):
    name: str
    statement: str
    passed: bool
    detail: str  # what was observed
    judged: bool = True  # if not, it is only reported
