"""What a benchmark found, as it is saved and printed."""

from collections.abc import Sequence
from pathlib import Path

from sdu.runs.results import read_record
from sdu.schema import Record

_COLUMNS = ["Operation", "Input", "Through", "Seconds", "Baseline's", "Ratio", "GB", "Baseline's", "Of peak rate"]
HEADER = f"| {' | '.join(_COLUMNS)} | Answer |\n{'|---' * (len(_COLUMNS) + 1)}|"


class Figure(Record):
    operation: str
    input: str
    through: str
    seconds: float
    baseline_seconds: float
    peak_bytes: int | None
    baseline_peak_bytes: int | None
    share_of_peak_rate: float | None
    is_same: bool
    peak_gigaflops: int  # of a large matrix product, in the same run

    @property
    def ratio(self) -> float:
        return self.baseline_seconds / self.seconds

    @property
    def line(self) -> str:
        cells = [
            *(self.operation, self.input, self.through),
            *(f"{self.seconds:.1f}", f"{self.baseline_seconds:.1f}", f"{self.ratio:.1f}×"),
            *(f"{size / 1e9:.2f}" if size else "—" for size in (self.peak_bytes, self.baseline_peak_bytes)),
            f"{self.share_of_peak_rate:.0%}" if self.share_of_peak_rate else "—",
            "same" if self.is_same else "DIFFERS",
        ]
        return f"| {' | '.join(cells)} |"


class Figures(Record):
    subject: str  # the model, the device and the precision
    figures: Sequence[Figure]


def saved_figures(file: Path | None, subject: str) -> list[Figure]:
    if not (file and file.exists()):
        return []
    if (saved := read_record(file, Figures)).subject != subject:
        raise SystemExit(f"{file} has the figures of {saved.subject}, not of {subject}. Choose another file.")
    return list(saved.figures)


def save_figures(file: Path, subject: str, figures: Sequence[Figure]) -> None:
    file.write_text(Figures(subject=subject, figures=figures).model_dump_json(indent=1) + "\n", encoding="utf-8")
