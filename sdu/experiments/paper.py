"""The experiment of "Syntax-Diversified Unlearning"."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sdu.engine.device import describe, deterministic
from sdu.experiments.inputs import find_inputs
from sdu.experiments.lab import Lab, Recipe, Subject
from sdu.experiments.profile import Profile
from sdu.runs.evidence import Candidates, Paraphrases
from sdu.runs.folder import open_run
from sdu.runs.manifest import MANIFEST_FILE, SETTINGS_FILE, Manifest, current_environment
from sdu.runs.results import FORMAT, RESULTS_FILE, Results, Row
from sdu.runs.stages import Observer, Runner, Stage, in_order


@dataclass(frozen=True)
class Experiment:
    candidates: Stage[Candidates]
    paraphrases: Stage[Paraphrases]
    measurements: list[tuple[Subject, list[Stage[Any]]]]

    @property
    def goals(self) -> list[Stage[Any]]:
        """Paraphrases come first, while vLLM can still have the whole card."""
        return [self.paraphrases, *(stage for _, stages in self.measurements for stage in stages)]


def design(lab: Lab) -> Experiment:
    profile = lab.profile
    original = lab.reference("original", lab.corpus.retain + lab.corpus.forget)
    retain_only = lab.reference("retain_only", lab.corpus.retain)
    candidates = lab.candidates(original, profile.paraphrase)
    paraphrases = lab.diversify(candidates, profile.diversify)
    npo = Recipe("npo", profile.unlearn, profile.precision, None, profile.paraphrase, profile.diversify)

    measurements: list[tuple[Subject, list[Stage[Any]]]] = [
        (bound, [lab.leak(bound), lab.utility(bound)]) for bound in (original, retain_only)
    ]
    for seed in profile.seeds:
        baseline = lab.unlearn("npo", original, seed, npo, paraphrases=None)
        diversified = lab.unlearn("npo_diversified", original, seed, replace(npo, add="paraphrases"), paraphrases)
        for arm in (baseline, diversified):
            measurements.append((arm, [lab.leak(arm), lab.utility(arm), lab.relearn(arm)]))
    return Experiment(candidates, paraphrases, measurements)


def plan(profile: Profile, out: Path, observer: Observer) -> list[Stage[Any]]:
    """The stages of a run from its start. Nothing is read or written."""
    return in_order(design(Lab.idle(profile, out, observer)).goals)


def reproduce(
    profile: Profile, out: Path, observer: Observer, *, tofu: Path | None = None, keep_weights: bool = False
) -> Results:
    """Runs whatever `out` does not hold already, and writes the results there."""
    with deterministic(), open_run(out) as folder:
        inputs = find_inputs(profile, tofu)
        environment = current_environment(describe(profile.device))
        runner = Runner(folder, environment, observer, keep_weights)
        experiment = design(Lab(profile, inputs, runner, observer.advanced))
        timings = runner.run(experiment.goals)

        results = Results(
            format=FORMAT,
            profile=profile.name,
            changes=profile.changes() + inputs.changes,
            seeds=list(profile.seeds),
            targets=len(inputs.corpus.targets),
            samples=profile.leak.samples,
            evidence={stage.kind: runner.file(stage) for stage in (experiment.candidates, experiment.paraphrases)},
            rows=[_row(runner, subject, stages) for subject, stages in experiment.measurements],
        )
        candidates = runner.output(experiment.candidates)
        manifest = Manifest(
            environment=environment,
            inputs=inputs.versions,
            paraphrase_engine=candidates.engine,
            paraphrase_fallback_reason=candidates.fallback_reason,
            stages=timings,
        )
        folder.write(SETTINGS_FILE, profile)
        folder.write(MANIFEST_FILE, manifest)
        folder.write(RESULTS_FILE, results)
    return results


def _row(runner: Runner, subject: Subject, measurements: list[Stage[Any]]) -> Row:
    metrics, evidence = subject.findings(runner, measurements)
    return Row(condition=subject.condition, seed=subject.seed, metrics=metrics, evidence=evidence)
