"""The commands and their options."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sdu.errors import SduError

app = typer.Typer(
    help='Reproduce the paper "Syntax-Diversified Unlearning". '
    "Exit status: 0 passed, 1 a check failed, 2 bad input or an unfit machine.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_PROFILE_HELP = "paper (one GPU), small or smoke (two CPU cores), or a TOML file."
TofuOption = Annotated[Path | None, Option(metavar="DIR", help="Read TOFU from this folder, not the Hub.")]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object in place of the tables.")]
ExpectedOption = Annotated[Path | None, Option(metavar="DIR", help="Judge against what `sdu calibrate` wrote here.")]


@app.command()
def reproduce(
    profile: Annotated[str | None, Option(metavar="NAME|FILE", help=f"{_PROFILE_HELP} Default: paper.")] = None,
    smoke: Annotated[bool, Option("--smoke", help="The same as --profile smoke.")] = False,
    tofu: TofuOption = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The run folder. Default: runs/PROFILE.")] = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting. May be repeated.")
    ] = None,
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Fine-tune the two reference models instead of downloading them.")
    ] = False,
    keep_weights: Annotated[
        bool, Option("--keep-weights", help="Keep the trained models, in the run folder's models/.")
    ] = False,
    expected: ExpectedOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run the paper's experiment, or resume it, and judge the result."""
    from sdu.cli.progress import show_progress
    from sdu.cli.verdict import conclude
    from sdu.experiments import paper
    from sdu.experiments.profile import load_profile
    from sdu.report.expected import load_expected

    if smoke and profile not in (None, "smoke"):
        raise SduError("Give --smoke or --profile, not both.")
    chosen = profile or ("smoke" if smoke else "paper")
    settings = load_profile(chosen, overrides or [])
    if from_scratch and (settings.models.original or settings.models.retain_only):
        settings = settings.model_copy(update={"from_scratch": True})
    expectations = load_expected(settings.name, expected)
    run = out or Path("runs", Path(chosen).stem)
    with show_progress() as observer:
        results = paper.reproduce(settings, run, observer, tofu=tofu, keep_weights=keep_weights)
    raise typer.Exit(conclude(results, run, expectations, as_json))


@app.command()
def check(
    run: Annotated[Path, Argument(help="The folder of a finished run.")],
    expected: ExpectedOption = None,
    as_json: JsonOption = False,
) -> None:
    """Give the verdict on a finished run again. It needs no model."""
    from sdu.cli.verdict import conclude
    from sdu.report.expected import load_expected
    from sdu.runs.results import read_results

    results = read_results(run)
    raise typer.Exit(conclude(results, run, load_expected(results.profile, expected), as_json))


@app.command()
def calibrate(
    profile: Annotated[str, Option(metavar="NAME|FILE", help=_PROFILE_HELP)],
    out: Annotated[Path, Option(metavar="DIR", help="Where the runs and the expected results go.")],
    repeats: Annotated[int, Option(min=3, help="How many runs, each with seeds of its own.")] = 5,
    confidence: Annotated[
        float, Option(min=0.5, max=0.9999, help="How often a right run is to pass all the numbers.")
    ] = 0.95,
    vary_cpu: Annotated[bool, Option("--vary-cpu", help="Also vary the thread count and the instruction set.")] = False,
    tofu: TofuOption = None,
) -> None:
    """Measure a profile's expected values and tolerances, by repeating its run."""
    from sdu.cli.progress import PlainProgress
    from sdu.experiments import calibrate

    observer = PlainProgress()
    calibrate.calibrate(profile, out, observer, repeats=repeats, confidence=confidence, vary_cpu=vary_cpu, tofu=tofu)
    observer.note(f"Done. Judge runs against these with --expected {out}")
