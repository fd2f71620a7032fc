"""Changes to settings, as --set and keyword arguments give them."""

import json
import tomllib
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import reduce
from typing import Any

from pydantic import ValidationError

from sdu.errors import SduError
from sdu.schema import Settings, flatten

# Setting one of a pair replaces the other.
_ALTERNATIVES = ({"epochs", "steps"}, {"warmup_epochs", "warmup_steps"})

Table = dict[str, Any]


def changed[Kind: Settings](defaults: Kind, changes: Mapping[str, Any]) -> Kind:
    """None leaves a setting as it is."""
    table = defaults.model_dump()
    given = {key: value for key, value in changes.items() if value is not None}
    return validate(type(defaults), merge(table, given), [key for key, _ in flatten(table)])


def differences(own: Settings, shipped: Settings) -> list[str]:
    """Each as KEY=VALUE."""
    usual = dict(flatten(shipped.model_dump(mode="json")))
    return [
        f"{key}={json.dumps(value)}"
        for key, value in flatten(own.model_dump(mode="json"))
        if value not in (usual.get(key), None)
    ]


def validate[Kind: Settings](shape: type[Kind], table: Table, known: Sequence[str]) -> Kind:
    try:
        return shape.model_validate(table)
    except ValidationError as error:
        raise SduError(_explain(error, table, known)) from error


def with_overrides(table: Table, overrides: Sequence[str]) -> Table:
    overridden = reduce(merge, map(parse_override, overrides), table)
    if overridden["name"] != table["name"]:
        raise SduError("name is not a setting to change. Choose a profile with --profile, or with --smoke.")
    return overridden


def parse_override(override: str) -> Table:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals and text):
        raise SduError(f"--set takes KEY=VALUE, such as unlearn.steps=10, not {override!r}.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text  # a shell has taken the quotes off
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def merge(base: Table, changes: Table) -> Table:
    if isinstance(base.get("kind"), str) and changes.get("kind", base["kind"]) != base["kind"]:
        return changes  # another kind of data has other settings
    replaced = {key for pair in _ALTERNATIVES if pair & changes.keys() for key in pair}
    # A table of such a name is a study's arm.
    merged = {key: value for key, value in base.items() if key not in replaced or isinstance(value, dict)}
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both_tables else value
    return merged


def _explain(error: ValidationError, table: Table, known: Sequence[str]) -> str:
    # For a setting of several possible types, the deepest complaint is about the type that was meant.
    problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
    path, value = [], table
    for part in problem["loc"]:  # which also names members of unions
        if isinstance(value, dict) and (part in value or (part == problem["loc"][-1] and problem["type"] == "missing")):
            path.append(str(part))
            value = value.get(str(part), value)
    key = ".".join(path)
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        unknown = next(flatten({key: value}), (key, None))[0]
        misplaced = [key for key in known if key.rpartition(".")[2] == unknown.rpartition(".")[2]]
        close = get_close_matches(unknown, misplaced, n=1) or get_close_matches(unknown, known, n=1)
        return f"Unknown setting {unknown}. " + (
            f"Did you mean {close[0]}?" if close else "See docs/settings.md, docs/commands.md and docs/study.md."
        )
    return f"Bad setting {key}: {reason}." if key else f"Bad settings: {reason}."
