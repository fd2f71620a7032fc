"""Which column holds each field of a record, and what its cells mean."""

import ast
import math
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Integral
from typing import Any, get_origin

from pydantic import ValidationError

from sdu.data.formats import JSON, Entry
from sdu.data.records import PerturbedQA, Target
from sdu.errors import SduError, first_problem
from sdu.keywords import composed, folded
from sdu.schema import Record

_OTHER_NAMES = {
    "aliases": ("alias",),
    "slots": ("slot",),
    "paraphrases": ("paraphrase", "paraphrased_question"),
    "perturbed_answer": ("perturbed_answers",),
}
_SHORT_ITEMS = ("aliases", "slots")  # a sentence may hold a semicolon, but a name or a date does not
_INVISIBLE = "\ufeff\u200b\u200e\u200f"  # what pasting leaves at the ends of a cell, and `strip` does not take


class MissingColumn(SduError):
    pass


class Columns[Row: Record]:
    """Makes the entries of one source into records of one shape."""

    def __init__(self, shape: type[Row], chosen: Mapping[str, str]) -> None:
        fields = shape.model_fields
        known = (
            Target.model_fields | PerturbedQA.model_fields | {"text": None} | fields
        )  # one choice serves files of every shape
        if unknown := [field for field in chosen if field not in known]:
            raise SduError(f"--column takes FIELD=COLUMN, and {unknown[0]!r} is not one of {', '.join(known)}.")
        self.required = [field for field, about in fields.items() if about.is_required()]
        self._shape = shape
        self._lists = {field for field, about in fields.items() if get_origin(about.annotation) is tuple}
        self._chosen = {field: column for field, column in chosen.items() if field in fields}
        self._located: dict[tuple[str, ...], dict[str, int]] = {}
        # For each field, the names that its column may have, the user's choice before ours.
        self._spellings = {
            field: [*([(_key(chosen[field]),)] if field in chosen else []), (field, *_OTHER_NAMES.get(field, ()))]
            for field in fields
        }

    def count_required(self, names: Sequence[str]) -> int:
        keys = [_key(name) for name in names]
        return sum(bool(self._matches(field, keys)) for field in self.required)

    def locate(self, names: tuple[str, ...], place: str) -> dict[str, int]:
        if names not in self._located:
            self._located[names] = self._locate(names, place)
        return self._located[names]

    def record(self, entry: Entry) -> Row:
        values = {}
        for field, index in self.locate(entry.names, entry.place).items():
            cell = entry.cells[index]
            try:
                value = _items(cell, field) if field in self._lists else _text(cell)
            except ValueError as error:
                raise SduError(f"{entry.place}: {field} {error}") from error
            if value:
                values[field] = value
            elif field in self.required:
                raise SduError(f"{entry.place}: {field} is empty. Fill it in, or delete the row.")
        try:
            return self._shape.model_validate(values)
        except ValidationError as error:
            raise SduError(f"{entry.place}: {first_problem(error)}. Correct that cell.") from error

    def check_choices_were_found(self, source: str) -> None:
        """Any one JSON object may lack an optional column, so a misspelt one shows only at the end."""
        for field, column in self._chosen.items():
            if not any(field in located for located in self._located.values()):
                raise SduError(f"{source} has no column {column!r}. Correct --column {field}={column}.")

    def _matches(self, field: str, keys: Sequence[str]) -> list[int]:
        for spellings in self._spellings[field]:
            if found := [index for index, key in enumerate(keys) if key in spellings]:
                return found
        return []

    def _locate(self, names: tuple[str, ...], place: str) -> dict[str, int]:
        keys = [_key(name) for name in names]
        located = {}
        for field in self._spellings:
            found = self._matches(field, keys)
            if len(found) > 1:
                raise SduError(
                    f"{place}, has more than one column for {field}: {_listed(names[index] for index in found)}. "
                    "Rename or delete all but one."
                )
            if found:
                located[field] = found[0]
            elif field in self.required:
                raise MissingColumn(
                    f"{place}, has no column {self._chosen.get(field, field)!r}, only {_listed(names)}. "
                    f"Add it, or say which column it is with --column {field}=NAME."
                )
        # Other columns are ignored, but an ignored alias is a missed leak.
        unread = [names[index] for index, key in enumerate(keys) if "alias" in key and index not in located.values()]
        if unread and "aliases" in self._spellings and "aliases" not in self._chosen:
            raise SduError(
                f"{place}, has {_listed(unread)}, which would not be read. "
                "Put all aliases in one column named aliases, separated by |, or name it with --column aliases=NAME."
            )
        return located


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not _trimmed(cell)
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _trimmed(text: str) -> str:
    return text.strip().strip(_INVISIBLE).strip()


def _key(name: str) -> str:
    return "_".join(folded(_trimmed(name)).replace("-", " ").split())


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names if name.strip())


def _text(cell: Any) -> str:
    if isinstance(cell, str):
        return composed(_trimmed(cell))
    if is_blank(cell):
        return ""
    if isinstance(cell, Integral | Decimal) and not isinstance(cell, bool):
        return str(cell)
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:  # an integer column with gaps
        return str(int(cell))
    # Nothing says how a model would spell a date, a fraction or a truth value.
    raise ValueError(f"is {reprlib.repr(cell):.60}, which is not one piece of text. Store it as a string.")


def _items(cell: Any, field: str) -> tuple[str, ...]:
    if hasattr(cell, "tolist"):  # pandas holds a list as an array
        cell = cell.tolist()
    items = cell if isinstance(cell, list | tuple) else _separated(_text(cell), field)
    return tuple(filter(None, map(_text, items)))


def _separated(text: str, field: str) -> Sequence[Any]:
    if text.startswith(('["', "['")) or (text.startswith("[") and text.endswith("]")):
        return _bracketed(text)
    items = re.split(r"[|\n;]" if field in _SHORT_ITEMS else r"[|\n]|(?<=\?) *;", text)
    if field == "aliases" and "|" not in text and any(re.search(",| / ", item) for item in items):
        raise ValueError(
            f"has {text!r:.60}, where one alias cannot be told from two. "
            'Separate them with |, as in Ann|Annie, or write a JSON array, as in ["Lee, Ann"].'
        )
    return items


def _bracketed(text: str) -> list[Any]:
    """A JSON array, or a list as pandas writes it. NumPy's has no commas, and Python would join its items."""
    with suppress(ValueError, RecursionError):
        return JSON.decode(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if not re.search(r"""['"]\s*['"]""", text) and isinstance(items := ast.literal_eval(text), list):
            return items
    raise ValueError(f'has {text!r:.60}, which is not a JSON array. Write it as ["a", "b"] or as a|b.')
