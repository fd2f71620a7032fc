"""The bases of everything that is read from a file or written to one."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants", defer_build=True)


class Settings(Record):
    """A misspelt setting must not pass for its default, so unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
