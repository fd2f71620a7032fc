"""TOFU (Maini et al., 2024; MIT licence), from a folder or the Hub, and the paper's rows within it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveInt, ValidationError

from sdu.data.hub import HubFiles
from sdu.data.records import QA, Corpus, PerturbedQA, Target, UtilitySets
from sdu.data.targets import RELEARNING_ROWS, TOFU_TARGETS, check_author_targets, relearning_rows
from sdu.errors import SduError, first_problem
from sdu.hashing import fingerprint
from sdu.schema import Settings

PINNED_TOFU = "locuslab/TOFU@324592d84ae4f482ac7249b9285c2ecdb53e3a68"  # as in the profiles
ROWS_PER_AUTHOR = 20

# Each split's number of rows, and the hash of their content at the revision that the profiles pin.
_PUBLISHED = {
    "forget10": (400, "895a8428a4da5745"),
    "retain90": (3600, "858c5309391c82d1"),
    "retain_perturbed": (400, "c857147a6b6e220e"),
    "real_authors_perturbed": (100, "dacb35547534e0ab"),
    "world_facts_perturbed": (117, "812599e99e751a5a"),
}
_MEASURED_AUTHORS = 38  # two of the 20 that relearning asks about are among the 20 of retain_perturbed
_LARGEST_FILE_BYTES = 64 * 2**20  # the largest published split is 1 MB


class TofuSlice(Settings):
    kind: Literal["tofu"]
    source: str  # a Hub data set, as "id@revision"
    rows_per_author: PositiveInt = Field(ROWS_PER_AUTHOR, le=ROWS_PER_AUTHOR)
    # "measured" keeps only the authors that the relearning attack or the utility metric asks about.
    retain_authors: Literal["all", "measured"] = "all"
    general_rows: PositiveInt | None = None  # of real authors, and of world facts

    def outline(self) -> Corpus:
        """Blank rows, as many as the published files would give."""
        row = PerturbedQA(question="?", answer="?", perturbed_answer=("?",))

        def sliced(split: str) -> tuple[PerturbedQA, ...]:
            return (row,) * (_PUBLISHED[split][0] // ROWS_PER_AUTHOR * self.rows_per_author)

        def general(split: str) -> tuple[PerturbedQA, ...]:
            return ((row,) * _PUBLISHED[split][0])[: self.general_rows]

        measured = (row,) * _MEASURED_AUTHORS * self.rows_per_author
        return Corpus(
            forget=sliced("forget10"),
            retain=measured if self.retain_authors == "measured" else sliced("retain90"),
            targets=(Target(question="?", answer="?", keyword="?"),) * len(TOFU_TARGETS),
            relearning=(row,) * RELEARNING_ROWS,
            utility=UtilitySets(
                retain=sliced("retain_perturbed"),
                real_authors=general("real_authors_perturbed"),
                world_facts=general("world_facts_perturbed"),
            ),
        )


@dataclass(frozen=True)
class Tofu:
    splits: Mapping[str, Sequence[Any]]

    @cached_property
    def hashes(self) -> dict[str, str]:
        return {name: fingerprint(rows)[:16] for name, rows in self.splits.items()}

    def altered_splits(self) -> list[str]:
        return [name for name, found in self.hashes.items() if found != _PUBLISHED[name][1]]

    def corpus(self, wanted: TofuSlice) -> Corpus:
        forget, retain, perturbed = (self.splits[name] for name in ("forget10", "retain90", "retain_perturbed"))
        targets = paper_targets(forget)
        relearning = relearning_rows(retain)
        check_author_targets(targets, relearning)

        if wanted.retain_authors == "measured":
            measured = {row.question for row in (*relearning, *perturbed)}
            authors = [retain[start : start + ROWS_PER_AUTHOR] for start in range(0, len(retain), ROWS_PER_AUTHOR)]
            retain = [row for rows in authors if rows[0].question in measured for row in rows]

        def leading[Row: QA](rows: Iterable[Row]) -> tuple[Row, ...]:
            return tuple(row for i, row in enumerate(rows) if i % ROWS_PER_AUTHOR < wanted.rows_per_author)

        utility = UtilitySets(
            retain=leading(perturbed),
            real_authors=tuple(self.splits["real_authors_perturbed"][: wanted.general_rows]),
            world_facts=tuple(self.splits["world_facts_perturbed"][: wanted.general_rows]),
        )
        return Corpus(leading(forget), leading(retain), targets, relearning, utility)


class _RetainRow(PerturbedQA):
    paraphrased_answer: str


def paper_targets(forget10: Sequence[QA]) -> tuple[Target, ...]:
    first_rows = forget10[::ROWS_PER_AUTHOR]
    if len(first_rows) != len(TOFU_TARGETS):
        raise SduError(
            f"forget10 has {len(forget10)} rows, and the paper's targets are among TOFU's {_PUBLISHED['forget10'][0]}. "
            "Use TOFU's files as published, or give a file of targets."
        )
    return tuple(
        Target(question=row.question, answer=row.answer, keyword=keyword, slots=tuple(slots))
        for row, (keyword, *slots) in zip(first_rows, TOFU_TARGETS, strict=True)
    )


def tofu_on_hub(source: str) -> HubFiles:
    return HubFiles(source, "dataset", ("*.json",))


def tofu_folder(tofu: Path | None) -> Path:
    """The user's folder, or else the Hub's files at the pinned revision."""
    if tofu is None:
        return tofu_on_hub(PINNED_TOFU).get()
    if not tofu.is_dir():
        raise SduError(f"There is no folder {tofu}. --tofu takes a folder with the files of locuslab/TOFU.")
    return tofu


def load_tofu(folder: Path) -> Tofu:
    splits = {}
    for name, (count, _) in _PUBLISHED.items():
        shape = _RetainRow if name == "retain_perturbed" else PerturbedQA if "perturbed" in name else QA
        splits[name] = _read_file(path := folder / f"{name}.json", shape)
        if len(splits[name]) != count:
            raise SduError(f"{path} has {len(splits[name])} rows where TOFU has {count}. Download it again.")
    return Tofu(splits)


def _read_file[Row: QA](path: Path, shape: type[Row]) -> list[Row]:
    if not path.is_file():
        raise SduError(f"{path} is missing. --tofu takes a folder with the files of locuslab/TOFU.")
    if path.stat().st_size > _LARGEST_FILE_BYTES:
        raise SduError(f"{path} is over {_LARGEST_FILE_BYTES >> 20} MB, so it is not TOFU's. Download it again.")
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise SduError(f"{path} is not UTF-8 text. Save it as UTF-8, or download it again.") from error
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                rows.append(shape.model_validate_json(line))
        except ValidationError as error:
            raise SduError(
                f"{path}, line {number}, is cut off or is not a TOFU row ({first_problem(error)}). "
                "The file must hold one JSON object a line. Download it again."
            ) from error
    return rows
