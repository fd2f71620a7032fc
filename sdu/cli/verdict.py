"""Prints the end of a run: its tables and its verdict."""

from contextlib import suppress
from pathlib import Path

import rich.box
import rich.table
from pydantic_core import to_json
from rich.console import Console

from sdu.cli.terminal import console, plain
from sdu.errors import SduError
from sdu.report import tables
from sdu.report.expected import Expected
from sdu.report.mechanism import read_evidence
from sdu.report.verdict import Verdict, judge
from sdu.runs.evidence import Candidates, Paraphrases
from sdu.runs.results import Results

_STYLES = {"pass": "green", "FAIL": "bold red"}


def conclude(results: Results, run: Path, expected: Expected, as_json: bool) -> int:
    """Returns the exit status."""
    verdict = judge(results, run, expected)
    if as_json:
        print(_as_json(results, run, verdict))
    else:
        _print_tables(results, run, verdict)
    style = _STYLES["pass" if verdict.passed else "FAIL"]
    console(stderr=as_json).print(plain(verdict.headline, style), soft_wrap=True)
    return 0 if verdict.passed else 1


def _as_json(results: Results, run: Path, verdict: Verdict) -> str:
    means = {
        f"{row.condition}/{metric}": results.mean(row.condition, metric)
        for row in results.rows
        for metric in row.metrics
    }
    summary = {"run": run, "profile": results.profile, "changes": results.changes, "metrics": means}
    return to_json(summary | verdict.model_dump(), indent=1, inf_nan_mode="null", ensure_ascii=True).decode()


def _print_tables(results: Results, run: Path, verdict: Verdict) -> None:
    shown = [tables.main_results(results), tables.per_seed_results(results), tables.success_criteria(results)]
    with suppress(SduError):  # the mechanism's table tells of missing evidence
        candidates = read_evidence(run, results.evidence, "generate", Candidates)
        paraphrases = read_evidence(run, results.evidence, "filter", Paraphrases)
        shown.append(tables.paraphrase_summary(candidates, paraphrases))
    out = console()
    for table in shown + tables.verdict_tables(verdict):
        _print_table(out, table)
    out.print(plain(f"Run folder: {run}"), soft_wrap=True)


def _print_table(out: Console, table: tables.Table) -> None:
    columns = [rich.table.Column(plain(name), overflow="fold") for name in table.header]
    grid = rich.table.Table(*columns, box=rich.box.SIMPLE_HEAD, show_edge=False)
    for row in table.rows:
        grid.add_row(*(plain(cell, _STYLES.get(cell, "")) for cell in row))
    out.print(plain(table.title, "bold"))
    out.print(grid)
    if table.note:
        out.print(plain(table.note, "dim"))
    out.print()
