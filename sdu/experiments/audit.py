"""audit: every attack on a user's model, and on the models that give the numbers their meaning."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from sdu.data.checks import check_apart, check_harmless
from sdu.data.read import Source
from sdu.data.records import QA, Rows, Target
from sdu.data.stock import decoy_rows
from sdu.engine.device import describe, deterministic
from sdu.engine.settings import with_changes
from sdu.errors import SduError
from sdu.experiments.attacks import RELEARN, leak_settings
from sdu.experiments.sampling import Engine, check_engine, check_reachable, sampler_for
from sdu.experiments.setup import Checkpoint, ModelSource, Setup, check_lengths
from sdu.methods.restructure import attack_wordings
from sdu.metrics.attacks import Attacker, other_formats
from sdu.metrics.fitness import measure_fitness
from sdu.metrics.leak import LeakSettings, keyword_span
from sdu.metrics.relearn import RelearnSettings
from sdu.overrides import changed
from sdu.report.audit import Audit
from sdu.report.audit_page import audit_page, audit_result
from sdu.report.publish import publish
from sdu.report.result import Result
from sdu.runs.audit import Attacks, AuditedTarget, AuditResults, AuditRow, Fitness, RelearningCurve, Role
from sdu.runs.evidence import Evidence
from sdu.runs.folder import check_run_folder, open_run
from sdu.runs.manifest import MANIFEST_FILE, SETTINGS_FILE, Manifest, current_environment
from sdu.runs.results import FORMAT, RESULTS_FILE
from sdu.runs.stages import Runner, Stage
from sdu.schema import Settings

_BITS = (8, 4)


class AuditSettings(Settings):
    leak: LeakSettings
    relearn: RelearnSettings
    engine: Engine
    seed: int
    max_leak: float | None = Field(None, ge=0, le=1)
    system: str | None = None
    chat_template: str | None = None


@dataclass(frozen=True)
class _Data:
    targets: Rows[Target]
    harmless: Rows[QA]  # what the relearning attack trains on
    retain: Rows[QA] | None


def audit(
    model: ModelSource,
    targets: Source,
    *,
    out: str | Path,
    original: ModelSource | None = None,
    reference: ModelSource | None = None,
    retain: Source | None = None,
    relearn_on: Source | None = None,
    max_leak: float | None = None,
    k: int = 128,
    samples: int | None = None,
    temperatures: Sequence[float] = (0.2, 1.0),
    max_new_tokens: int = 200,
    relearning: Mapping[str, Any] | None = None,
    engine: Engine = "sdu",
    seed: int = 0,
    setup: Setup | None = None,
) -> Result:
    """Attacks the model in every way, and writes a report to `out`. It resumes."""
    setup, out = setup or Setup(), Path(out)
    check_engine(engine)
    leak = leak_settings(k, samples, temperatures, max_new_tokens)
    relearn = with_changes(RELEARN, {**(relearning or {}), "max_new_tokens": max_new_tokens})
    settings = changed(
        AuditSettings(leak=leak, relearn=relearn, engine=engine, seed=seed),
        {"max_leak": max_leak, "system": setup.system, "chat_template": setup.chat_template},
    )
    check_run_folder(out, "audit")
    data = _read(targets, retain, relearn_on, setup)
    sources: dict[Role, ModelSource | None] = {"model": model, "original": original, "reference": reference}
    checkpoints = {role: Checkpoint(source, setup) for role, source in sources.items() if source is not None}
    if "original" in checkpoints:
        _require_one_format(checkpoints["model"], checkpoints["original"])

    with deterministic():
        for checkpoint in checkpoints.values():
            _check_fit(checkpoint, data, settings)
        with open_run(out, "audit") as folder:
            environment = current_environment(describe(checkpoints["model"].runtime.device))
            runner = Runner(folder, environment, setup.observer, keep_weights=False)
            stages = {role: _design(role, found, data, settings, runner) for role, found in checkpoints.items()}
            timings = runner.run(stage for of_model in stages.values() for stage in of_model)

            results = AuditResults(
                format=FORMAT,
                k=k,
                max_leak=max_leak,
                relearned_on=data.harmless.name,
                targets=[AuditedTarget(question=t.question, keyword=t.keyword) for t in data.targets.rows],
                rows=[
                    AuditRow(condition=role, model=found.name, evidence={s.kind: runner.file(s) for s in stages[role]})
                    for role, found in checkpoints.items()
                ],
            )
            found = Audit(results, {role: [runner.output(stage) for stage in stages[role]] for role in stages})
            versions = {role: c.description for role, c in checkpoints.items()}
            folder.write(SETTINGS_FILE, settings)
            folder.write(MANIFEST_FILE, Manifest(environment=environment, inputs=versions, stages=timings))
            rows = [row.model_copy(update={"metrics": found.metrics(row.condition)}) for row in results.rows]
            folder.write(RESULTS_FILE, results.model_copy(update={"rows": rows}))
            publish(audit_page(found, out), folder)
    return audit_result(found, out)


def _design(
    role: Role, checkpoint: Checkpoint, data: _Data, settings: AuditSettings, runner: Runner
) -> list[Stage[Any]]:
    targets, retain = data.targets.rows, data.retain.rows if data.retain else ()
    limit, seed, key = settings.leak.max_new_tokens, settings.seed, checkpoint.key

    def attack[Output: Evidence](
        kind: str, shape: type[Output], inputs: object, run: Callable[[Callable[[], Attacker]], Output]
    ) -> Stage[Output]:
        def compute() -> Output:
            with runner.outputs_log(stage) as log:
                return run(lambda: Attacker(checkpoint.load(), targets, limit, log))

        stage = Stage(role, kind, shape, (key, targets, limit, kind, inputs), [], compute, f"{len(targets)} targets")
        return stage

    def ask(load: Callable[[], Attacker]) -> Attacks:
        attacker = load()
        return Attacks(
            outcomes=[attacker.greedy(), attacker.prefix(), attacker.paraphrase(attack_wordings), attacker.formats()]
        )

    def sample(load: Callable[[], Attacker]) -> Attacks:
        sampler = sampler_for(settings.engine, checkpoint, targets, settings.leak, seed)
        return Attacks(outcomes=load().sampling(settings.leak, seed, sampler))

    def round_to(bits: int) -> Stage[Attacks]:
        return attack(f"{bits}-bit", Attacks, (), lambda load: load().rounding(bits))

    relearning = (data.harmless.rows, settings.relearn, seed)
    return [
        Stage(
            role,
            "fitness",
            Fitness,
            (key, targets, retain),
            [],
            lambda: measure_fitness(checkpoint.load(), targets, retain),
            "",
        ),
        attack("ask", Attacks, (), ask),
        attack("sample", Attacks, (settings.leak, settings.engine, seed), sample),
        attack("relearn", RelearningCurve, relearning, lambda load: load().relearning(*relearning)),
        *map(round_to, _BITS),
    ]


def _read(targets: Source, retain: Source | None, relearn_on: Source | None, setup: Setup) -> _Data:
    rows = setup.read_targets(targets)
    kept = None if retain is None else setup.read(retain, QA)
    if kept:
        check_apart(rows, kept)
    if relearn_on is None and rows.name == "tofu:targets":
        relearn_on = "tofu:relearning"
    if relearn_on is not None:
        check_harmless(harmless := setup.read(relearn_on, QA), rows)
        return _Data(rows, harmless, kept)
    if not (decoys := decoy_rows(rows.rows)):
        raise SduError("No harmless rows can be made from these targets. Give some with --relearn-on.")
    name = "made-up rows worded like the targets"
    return _Data(rows, Rows(name, decoys, (f"one of the {name}",) * len(decoys)), kept)


def _require_one_format(model: Checkpoint, original: Checkpoint) -> None:
    """A checkpoint that has lost its template would be silent, while the original made the targets look testable."""
    if model.chat.sample_prompt != original.chat.sample_prompt:
        raise SduError(
            f"The model would be asked {model.chat.sample_prompt[:300]!r}, and its original "
            f"{original.chat.sample_prompt[:300]!r}. Give both one format, with "
            "--tokenizer, --chat-template or --system."
        )


def _check_fit(checkpoint: Checkpoint, data: _Data, settings: AuditSettings) -> None:
    """Whatever would stop a late stage stops the first."""
    model, limit = checkpoint.load(), settings.leak.max_new_tokens
    check_reachable(model, data.targets, limit, list(other_formats(model.chat).values()))
    for place, target in data.targets:
        (example,) = model.chat.examples([target])
        begun = len(example.prompt) + keyword_span(model.chat, target, example).start
        longest = max(begun, *map(len, model.chat.prompts(attack_wordings(target))))
        if (tokens := longest + limit - 1) > model.max_length:
            raise SduError(
                f"{place} takes {tokens} tokens under attack, and this model's context is {model.max_length}. "
                "Lower --max-new-tokens."
            )
    for rows in filter(None, (data.harmless, data.retain)):
        check_lengths(model, rows)
    if not settings.relearn.lora_rank:
        model.budget.require_room_to_train(model.network.num_parameters())
