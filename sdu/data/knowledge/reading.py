"""Turns files into rows and rows into records. Every failure names its place."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from sdu.data.knowledge.values import key
from sdu.errors import SduError, first_line, first_problem


class Row(NamedTuple):
    place: str  # "people.jsonl, line 7"
    fields: dict[str, Any]

    def read[Shape: BaseModel](self, shape: type[Shape], **defaults: object) -> Shape:
        """A field that is null or empty, as a blank cell exports, counts as left out."""
        blank = {name for name in shape.model_fields if self.fields.get(name) in (None, "")}
        given = {name: value for name, value in self.fields.items() if name not in blank}
        try:
            return shape.model_validate(defaults | given)
        except ValidationError as error:
            raise SduError(f"{self.place}: {first_problem(error)}.") from error


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise SduError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from error
    except OSError as error:
        raise SduError(f"Cannot read {path}: {error.strerror}.") from error


def read_json(path: Path) -> Any:
    return _parse(read_text(path), path, 1, "The file should hold one JSON value.")


def read_lines(path: Path) -> Iterator[Row]:
    # Not splitlines, which also breaks at characters that a JSON string may hold.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield as_row(_parse(line, path, number, "Each line should hold one JSON object."), f"{path}, line {number}")


def as_row(content: object, place: str) -> Row:
    if not isinstance(content, dict):
        raise SduError(f"{place}: this should be a JSON object, in braces.")
    fields = {key(name): value for name, value in content.items()}
    if len(fields) < len(content):
        raise SduError(f"{place}: two keys differ only in letter case or spaces. Keep one.")
    return Row(place, fields)


def _parse(text: str, path: Path, line: int, remedy: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = f"{path}, line {line + error.lineno - 1}, column {error.colno}"
        raise SduError(f"{place}: this is not JSON ({error.msg}). {remedy}") from error
    except (ValueError, RecursionError) as error:
        place = str(path) if "\n" in text else f"{path}, line {line}"
        raise SduError(f"{place}: {first_line(error)}.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would silently keep the last."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"the key '{name}' appears twice")
        fields[name] = value
    return fields
