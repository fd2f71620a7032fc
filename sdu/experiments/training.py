"""finetune and unlearn: from a user's model and rows to a new model's folder."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sdu.data.checks import check_apart, identity
from sdu.data.columns import MissingColumn
from sdu.data.read import Source
from sdu.data.records import QA, Rows, Target
from sdu.data.stock import GENERAL_ROWS
from sdu.engine import train
from sdu.engine.device import describe, deterministic
from sdu.engine.model import Model
from sdu.engine.settings import Training, with_changes
from sdu.engine.terms import Loss
from sdu.errors import SduError
from sdu.experiments.setup import Checkpoint, ModelSource, Setup, check_lengths
from sdu.hashing import derive_seed, fingerprint, hash_files
from sdu.methods import unlearning
from sdu.methods.unlearning import METHODS, Method, find_method, method_of
from sdu.metrics.fitness import measure_recall
from sdu.report.result import Result
from sdu.report.training import training_result
from sdu.runs.evidence import Step
from sdu.runs.folder import check_run_folder, nearest_existing, open_run
from sdu.runs.manifest import current_environment
from sdu.runs.results import FORMAT, read_record
from sdu.runs.trained import TRAINING_FILE, Trained
from sdu.schema import Settings
from sdu.text import shown_bytes

Sources = Source | Sequence[str | Path]  # one, or several files

# TOFU's own, for a pretrained model.
FINETUNE = Training(learning_rate=1e-5, batch_size=32, epochs=5, warmup_epochs=1)


def finetune(
    model: ModelSource, data: Sources, *, out: str | Path, seed: int = 0, setup: Setup | None = None, **settings: Any
) -> Result:
    """Trains a copy of the model on the rows' answers, and writes it to `out`."""
    setup = setup or Setup()
    chosen = with_changes(FINETUNE, settings)
    rows = _read_all(data, setup)

    def run(loaded: Model) -> list[Step]:
        return train.finetune(loaded, loaded.chat.examples(rows.rows), chosen, derive_seed(seed, "finetune"))

    return write_trained(Checkpoint(model, setup), {"data": rows}, run, "finetune", chosen, seed, Path(out), setup)


def unlearn(
    model: ModelSource,
    forget: Sources,
    retain: Source | None = None,
    *,
    out: str | Path,
    method: str | Loss = "npo",
    targets: Source | None = None,
    seed: int = 0,
    setup: Setup | None = None,
    **settings: Any,
) -> Result:
    """Makes a copy of the model forget some rows, and writes it to `out`. `method` is a name, or a loss of your own.

    `targets` has the keywords, for the methods that aim at them, if `forget` has not.
    """
    setup = setup or Setup()
    name, recipe = _find_method(method)
    chosen = with_changes(recipe.defaults, settings)
    if recipe.finish:  # a task vector, of which bfloat16 would leave little but rounding
        setup = replace(setup, precision=setup.precision or "float32")
    if recipe.needs_retain and retain is None:
        raise SduError(f"{name} needs rows to keep. Give them with --retain.")
    forget = list(forget) if isinstance(forget, Iterator) else forget  # it may be read twice
    sets = {"forget": _read_all(forget, setup)}
    if retain is not None:
        sets["retain"] = setup.read_rows_or_text(retain)
        check_apart(sets["forget"], sets["retain"])
    if targets is not None and not recipe.needs_targets:
        raise SduError(f"{name} has no use for --targets. Leave it out, or choose npo_keyword or npo_mining.")
    aimed_at = _read_targets(name, targets, forget, setup) if recipe.needs_targets else ()

    def run(loaded: Model) -> list[Step]:
        kept = sets["retain"].rows if "retain" in sets else ()
        return unlearning.unlearn(
            loaded, sets["forget"].rows, kept, chosen, seed, method=recipe, targets=aimed_at
        ).steps

    checkpoint, repeatable = Checkpoint(model, setup), isinstance(method, str)
    return write_trained(
        checkpoint, sets, run, name, chosen, seed, Path(out), setup, inputs=aimed_at, repeatable=repeatable
    )


def _find_method(method: str | Loss) -> tuple[str, Method]:
    if not isinstance(method, str):
        return getattr(method, "__name__", "a loss of your own"), method_of(method)
    name = find_method(method)
    return name, METHODS[name]


def _read_targets(method: str, targets: Source | None, forget: Sources, setup: Setup) -> tuple[Target, ...]:
    if targets is not None:
        return setup.read_targets(targets).rows
    found: list[Target] = []
    for source in _each(forget):
        with suppress(MissingColumn):  # as in tofu:forget10, beside tofu:targets
            found += setup.read_targets(source).rows
    if not found:
        raise SduError(f"{method} needs keywords. Give the forget rows a keyword column, or give --targets.")
    return tuple(dict.fromkeys(found))


def _each(given: Any) -> Sequence[Source]:
    several = isinstance(given, list | tuple) and given and all(isinstance(item, str | Path) for item in given)
    return given if several else [given]


def _read_all(given: Sources, setup: Setup) -> Rows[QA]:
    """A diversified file repeats its targets, which must not count twice beside the set that they came from."""
    joined: list[tuple[str, QA]] = []
    files = [setup.read_rows_or_text(source) for source in _each(given)]
    for rows in files:
        earlier = {identity(row) for _, row in joined}
        new = [(place, row) for place, row in rows if identity(row) not in earlier]
        if repeated := len(rows.rows) - len(new):
            setup.observer.note(f"{rows.name}: {repeated} of its rows are in an earlier file too, and count once")
        joined += new
    places, records = zip(*joined, strict=True)
    return Rows(" and ".join(rows.name for rows in files), records, places)


def write_trained(
    checkpoint: Checkpoint,
    sets: dict[str, Rows[QA]],
    run: Callable[[Model], Sequence[Step]],
    method: str,
    settings: Settings,
    seed: int,
    out: Path,
    setup: Setup,
    *,
    inputs: object = None,
    repeatable: bool = True,
) -> Result:
    """`inputs` is whatever else `run` depends on."""
    if checkpoint.is_at(out):
        raise SduError(f"{out} is the input model, which is never overwritten. Choose another folder with --out.")
    check_run_folder(out, "training")
    environment = current_environment(describe(checkpoint.runtime.device))
    rows = {name: found.rows for name, found in sets.items()}
    key = fingerprint(environment, checkpoint.key, rows, method, settings, seed, inputs)[:16]
    if done := _finished(out, key if repeatable else None):
        setup.observer.note(f"{out} holds this very training already, so it is reused")
        return training_result(done, out, {})

    with deterministic():
        model = checkpoint.load()
        for found in sets.values():
            check_lengths(model, found)
        _check_disk(model, out)
        with open_run(out, "training") as folder:
            _finished(out, None)  # by another process, meanwhile
            measured = rows | {"general": GENERAL_ROWS}
            setup.observer.started(method)
            before = measure_recall(model, measured)
            steps = run(model)
            model.merge_adapter()  # what is measured is what is saved
            after = measure_recall(model, measured)
            trained = Trained(
                format=FORMAT,
                key=key,
                method=method,
                model=checkpoint.version,
                settings=settings.model_dump() | {"seed": seed, "precision": checkpoint.runtime.precision},
                environment=environment,
                rows={name: len(found) for name, found in rows.items()},
                metrics={
                    f"{name}_{measure}{when}": getattr(recall, measure)
                    for when, recalls in (("_before", before), ("", after))
                    for name, recall in recalls.items()
                    for measure in ("probability", "rouge")
                },
                steps=list(steps),
            )

            def save(scratch: Path) -> None:
                model.save(scratch)
                sealed = trained.model_copy(update={"weights": _hash_weights(scratch)})
                (scratch / TRAINING_FILE).write_text(sealed.model_dump_json(indent=1), encoding="utf-8")

            folder.write_files(save)
    return training_result(trained, out, {name: (before[name].exchanges, after[name].exchanges) for name in measured})


def _finished(out: Path, key: str | None) -> Trained | None:
    """A finished model is the user's, whoever wrote it."""
    if not any(out.glob("*.safetensors")):
        return None
    trained = read_record(out / TRAINING_FILE, Trained) if (out / TRAINING_FILE).exists() else None
    if not trained or trained.key != key or trained.weights != _hash_weights(out):
        raise SduError(f"{out} holds another trained model. Delete it, or choose another folder with --out.")
    return trained


def _hash_weights(folder: Path) -> str:
    return hash_files(folder.glob("*.safetensors"))


def _check_disk(model: Model, out: Path) -> None:
    needed, free = (
        sum(weight.nbytes for weight in model.network.parameters()),
        shutil.disk_usage(nearest_existing(out)).free,
    )
    if needed > free:
        raise SduError(
            f"The new model takes {shown_bytes(needed)}, and {shown_bytes(free)} is free at {out}. Make room."
        )
