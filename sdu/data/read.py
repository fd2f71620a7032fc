"""A user's rows, from a file, TOFU, the Hub or memory. They are read whole, or refused with the place and cause."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from pathlib import Path
from typing import Any, cast

from sdu.data.columns import Columns, MissingColumn, is_blank
from sdu.data.formats import LARGEST_FILE_BYTES, MOST_ROWS, Entry, check_size, read_file, read_objects, read_text
from sdu.data.passages import split_passages
from sdu.data.records import QA, Rows, Text
from sdu.data.targets import check_author_targets, relearning_rows
from sdu.data.tofu import paper_targets, tofu_folder
from sdu.errors import SduError, first_line
from sdu.schema import Record

Source = str | Path | Iterable[QA] | Iterable[Mapping[str, Any]]

_IN_MEMORY = "the given data"
_DATA_SET = re.compile(r"hf:(?P<path>[\w.-]+/[\w.-]+)(/(?P<name>[^:@]+))?(:(?P<split>[\w.]+))?(@(?P<revision>[^:]+))?")
_TABLE = re.compile(r"\S\t|^\W*(question|answer)\W*[,;]|[,;]\W*(question|answer)\W*$", re.IGNORECASE | re.MULTILINE)


class _Document(Record):
    text: Text


def read_rows[Row: Record](
    source: Source, shape: type[Row], *, columns: Mapping[str, str] | None = None, tofu: Path | None = None
) -> Rows[Row]:
    """`columns` maps a field to the user's name for it. `tofu` is a folder to use in place of the Hub's TOFU."""
    name = str(source) if isinstance(source, str | Path) else _IN_MEMORY
    header = Columns(shape, columns or {})
    if isinstance(source, str) and source.startswith("tofu:"):
        header = Columns(shape, {})  # the choice, now checked, is about the user's own files
        found = _read_tofu(name, header, tofu)
    elif isinstance(source, str) and source.startswith("hf:"):
        found = _read_data_set(source)
    elif isinstance(source, str | Path):
        found = read_file(Path(source).expanduser(), header)
    else:
        found = read_objects(name, source)

    entries = list(islice(found, MOST_ROWS + 1))
    check_size(name, len(entries))
    entries = [entry for entry in entries if not all(map(is_blank, entry.cells))]
    if not entries:
        raise SduError(f"{name} has no rows. Give at least one, with {', '.join(header.required)}.")
    rows = tuple(map(header.record, entries))
    header.check_choices_were_found(name)
    return Rows(name, rows, tuple(entry.place for entry in entries))


def read_rows_or_text(
    source: Source, *, columns: Mapping[str, str] | None = None, tofu: Path | None = None
) -> Rows[QA]:
    """Questions and answers if there are such columns, or else passages: of a column of text, or of a plain file."""
    source = source if isinstance(source, str | Path | Sized) else cast(Source, list(source))  # it may be read twice
    path = Path(source).expanduser() if isinstance(source, str | Path) else Path()
    suffix = path.suffix.lower() if path.is_file() and path.stat().st_size <= LARGEST_FILE_BYTES else ""
    # A spreadsheet that is saved as .txt has tabs, or names our columns at its top.
    if suffix == ".md" or (suffix == ".txt" and not _TABLE.search(read_text(path)[:2000])):
        texts = [(str(source), read_text(path))]
    else:
        try:
            return read_rows(source, QA, columns=columns, tofu=tofu)
        except MissingColumn as missing:
            try:
                texts = [(place, row.text) for place, row in read_rows(source, _Document, columns=columns, tofu=tofu)]
            except MissingColumn:
                raise missing from None
    found = [
        (f"{place}, from character {start + 1}", row) for place, text in texts for start, row in split_passages(text)
    ]
    if not found:
        raise SduError(f"{source} has no text.")
    places, rows = zip(*found, strict=True)
    return Rows(str(source) if isinstance(source, str | Path) else _IN_MEMORY, rows, places)


def _read_tofu[Row: Record](source: str, header: Columns[Row], tofu: Path | None) -> Iterator[Entry]:
    split = source.removeprefix("tofu:")
    if split == "targets":
        targets = paper_targets(read_rows("tofu:forget10", QA, tofu=tofu).rows)
        check_author_targets(targets, relearning=())
        return read_objects(source, targets)
    if split == "relearning":
        return read_objects(source, relearning_rows(read_rows("tofu:retain90", QA, tofu=tofu).rows))
    folder = tofu_folder(tofu)
    files = {file.stem: file for file in sorted(folder.glob("*.json"))}
    if split not in files:
        raise SduError(
            f"There is no {source}, as {folder} has no {split}.json. "
            f"After tofu: comes one of {', '.join([*files, 'targets', 'relearning'])}."
        )
    return read_file(files[split], header)


def _read_data_set(source: str) -> Iterator[Entry]:
    if not (parts := _DATA_SET.fullmatch(source)):
        raise SduError(f"{source} does not name a data set. Write hf:OWNER/NAME[/CONFIG][:SPLIT][@REVISION].")
    import datasets  # from version 4 on, it runs no code of a data set's

    try:
        builder = datasets.load_dataset_builder(parts["path"], parts["name"], revision=parts["revision"])
        # Every split is downloaded, so the size that counts is that of them all, where the data set states it.
        check_size(source, sum(split.num_examples or 0 for split in (builder.info.splits or {}).values()))
        builder.download_and_prepare()
        splits = builder.as_dataset()
    except SduError:
        raise
    except Exception as error:  # `datasets` and the libraries below it have no common class of error
        raise SduError(
            f"Cannot get {source} ({first_line(error.__cause__ or error)}). "
            "Check hf:OWNER/NAME[/CONFIG][:SPLIT][@REVISION] and the network, or give the rows as a file."
        ) from error
    split = parts["split"] or (next(iter(splits)) if len(splits) == 1 else None)
    if split not in splits:
        raise SduError(f"{source} needs one of the splits {', '.join(splits)}. Name it as in hf:OWNER/NAME:SPLIT.")
    return read_objects(source, splits[split])
