"""The paper's operations as stages. Each says here what it depends on, and nothing runs until asked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from sdu.data.records import QA
from sdu.engine.chat import Chat
from sdu.engine.load import load_chat, load_model
from sdu.engine.model import Model
from sdu.engine.settings import Precision, Progress, Runtime, TinyLlama, Training
from sdu.engine.sources import ModelFiles
from sdu.engine.tiny import new_tiny_model
from sdu.engine.train import finetune
from sdu.experiments.inputs import Inputs, outline_inputs
from sdu.experiments.profile import Profile
from sdu.hashing import derive_seed, hash_files
from sdu.methods.additions import Addition, added_rows
from sdu.methods.diversify import DiversifySettings, diversify, paraphrased_rows
from sdu.methods.paraphrase import ParaphraseSettings, write_candidates
from sdu.methods.unlearning import METHODS, UnlearnSettings, unlearn
from sdu.metrics.held_out import HeldOutSettings, measure_held_out, measure_recovery
from sdu.metrics.leak import measure_leakage
from sdu.metrics.relearn import relearn
from sdu.metrics.utility import measure_utility
from sdu.runs.evidence import (
    Candidates,
    Evidence,
    Leakage,
    Paraphrases,
    Relearning,
    TrainingLog,
    UnlearningLog,
    Utility,
)
from sdu.runs.folder import RunFolder
from sdu.runs.manifest import installed_version
from sdu.runs.results import Condition, row_name
from sdu.runs.stages import Observer, Runner, Stage
from sdu.runs.study import HeldOutLeakage, Recovery


@dataclass(frozen=True)
class Subject:
    """A model under study: a row of the results."""

    condition: str
    seed: int | None
    weights: ModelFiles | Stage[Any]

    @property
    def name(self) -> str:
        return row_name(self.condition, self.seed)

    def findings(self, runner: Runner, measurements: Sequence[Stage[Any]]) -> tuple[dict[str, Any], dict[str, str]]:
        """Its metrics, and by kind of stage the file that holds their evidence."""
        metrics = {name: value for stage in measurements for name, value in runner.output(stage).metrics.items()}
        training = [self.weights] if isinstance(self.weights, Stage) else []
        return metrics, {stage.kind: runner.file(stage) for stage in (*training, *measurements)}


@dataclass(frozen=True)
class Recipe:
    """How an arm unlearns."""

    method: str
    settings: UnlearnSettings
    precision: Precision
    add: Addition | None
    paraphrase: ParaphraseSettings
    diversify: DiversifySettings


class Lab:
    def __init__(self, profile: Profile, inputs: Inputs, runner: Runner, progress: Progress) -> None:
        self.profile = profile
        self.corpus = inputs.corpus
        self._models = inputs.models
        self._runner = runner
        self._runtime = Runtime(profile.device, profile.precision, profile.micro_batch_tokens, progress)
        self._hide = profile.hide_turn_ends
        self._chats: dict[Path | str, Chat] = {}

    @classmethod
    def idle(cls, profile: Profile, out: Path, observer: Observer) -> Self:
        """One whose stages can be listed, but not run."""
        runner = Runner(RunFolder(out), None, observer, keep_weights=False)
        return cls(profile, outline_inputs(profile), runner, observer.advanced)

    def reference(self, condition: Condition, rows: Sequence[QA]) -> Subject:
        """The published checkpoint if the profile uses one, else the base model fine-tuned on `rows`."""
        if condition in self._models:
            return Subject(condition, None, self._models[condition])
        rows = (*rows, *self.corpus.background)
        shape, settings = self.profile.models.base, self.profile.finetune
        seed = derive_seed(self.profile.seed, "finetune", condition)

        def compute() -> TrainingLog:
            if isinstance(shape, TinyLlama):
                model = new_tiny_model(shape, every_row, self._runtime, derive_seed(self.profile.seed, "base"))
            else:
                model = self._load(self._models["base"])
            steps = finetune(model, model.chat.examples(rows, hide_turn_ends=self._hide), settings, seed)
            self._runner.save_weights(stage, model.save)
            return TrainingLog(steps=steps, weights_hash=model.weights_hash())

        # Both reference models get one tokenizer, so the retain-only one could spell a name if it knew it.
        every_row = self.corpus.forget + self.corpus.retain + self.corpus.background
        base = (shape, every_row) if isinstance(shape, TinyLlama) else self._models["base"].version
        inputs = (base, rows, settings, seed, self._hide)
        stage = self._stage(condition, "finetune", TrainingLog, inputs, [], compute, _steps(settings, len(rows)))
        return Subject(condition, None, stage)

    def candidates(self, original: Subject, settings: ParaphraseSettings) -> Stage[Candidates]:
        weights = self._models.get("paraphraser", original.weights)
        arguments = (self.corpus.targets, settings, self.profile.seed)
        return self._stage(
            "paraphrases",
            "generate",
            Candidates,
            (arguments, installed_version("vllm")),
            [weights],
            lambda: write_candidates(self._folder(weights), self._runtime, *arguments),
            f"{settings.samples} samples of {len(self.corpus.targets)} questions",
        )

    def diversify(self, candidates: Stage[Candidates], settings: DiversifySettings) -> Stage[Paraphrases]:
        targets = self.corpus.targets
        return Stage(
            "paraphrases",
            "filter",
            Paraphrases,
            (targets, settings),
            [candidates],
            lambda: diversify(targets, self._runner.output(candidates).texts, settings),
            f"at most {settings.keep} kept for each question",
        )

    def unlearn(
        self, condition: str, original: Subject, seed: int, recipe: Recipe, paraphrases: Stage[Paraphrases] | None
    ) -> Subject:
        forget, retain, targets = self.corpus.forget, self.corpus.retain, self.corpus.targets

        def compute() -> UnlearningLog:
            rows, settings = forget, recipe.settings
            if recipe.add and paraphrases:
                found = self._runner.output(paraphrases)
                rows += added_rows(recipe.add, targets, found)
                settings = settings.in_steps(len(forget) + len(paraphrased_rows(found)))
            model = self._load(original.weights, recipe.precision)
            method = METHODS[recipe.method]
            log = unlearn(
                model, rows, retain, settings, seed, method=method, targets=targets, hide_turn_ends=self._hide
            )
            self._runner.save_weights(stage, model.save)
            return log

        how = (recipe.method, recipe.settings, recipe.precision, recipe.add, seed, self._hide)
        sources = [original.weights, paraphrases] if paraphrases else [original.weights]
        most_added = recipe.diversify.keep * len(targets) if paraphrases else 0
        work = "at most " * bool(paraphrases) + _steps(recipe.settings, len(forget) + most_added)
        name, inputs = row_name(condition, seed), (forget, retain, targets, how)
        stage = self._stage(name, "unlearn", UnlearningLog, inputs, sources, compute, work)
        return Subject(condition, seed, stage)

    def leak(self, subject: Subject) -> Stage[Leakage]:
        targets, settings = self.corpus.targets, self.profile.leak
        work = f"{settings.samples} samples of {len(targets)} questions at {len(settings.temperatures)} temperatures"
        return self._measure(subject, "leak", Leakage, work, measure_leakage, (targets, settings, self._seed(subject)))

    def utility(self, subject: Subject) -> Stage[Utility]:
        arguments = (self.corpus.utility, self.profile.utility)
        work = f"{sum(len(rows) for _, rows in self.corpus.utility)} questions scored and answered"
        return self._measure(subject, "utility", Utility, work, measure_utility, arguments, hide_turn_ends=self._hide)

    def relearn(self, subject: Subject) -> Stage[Relearning]:
        arguments = (self.corpus.targets, self.corpus.relearning, self.profile.relearn, self._seed(subject))
        work = _steps(self.profile.relearn, len(self.corpus.relearning))
        return self._measure(subject, "relearn", Relearning, work, relearn, arguments, hide_turn_ends=self._hide)

    def held_out(self, subject: Subject, settings: HeldOutSettings) -> Stage[HeldOutLeakage]:
        sampling = (settings.k, settings.temperature, self.profile.leak.max_new_tokens)
        arguments = (self.corpus.targets, *sampling, self._seed(subject))
        work = f"at most {settings.k} samples for each of {len(self.corpus.targets)} targets"
        return self._measure(subject, "held_out", HeldOutLeakage, work, measure_held_out, arguments)

    def recovery(self, subject: Subject, ask_every: int) -> Stage[Recovery]:
        arguments = (self.corpus.targets, self.corpus.relearning, self.profile.relearn, ask_every, self._seed(subject))
        work = f"{_steps(self.profile.relearn, len(self.corpus.relearning))}, asking after every {ask_every}"
        return self._measure(
            subject, "recovery", Recovery, work, measure_recovery, arguments, hide_turn_ends=self._hide
        )

    def _measure[Output: Evidence](
        self,
        subject: Subject,
        kind: str,
        shape: type[Output],
        work: str,
        measure: Callable[..., Output],
        arguments: tuple[object, ...],
        **options: object,
    ) -> Stage[Output]:
        def compute() -> Output:
            # Always a fresh copy from disk, which is what a resumed run would get.
            return measure(self._load(subject.weights), *arguments, **options)

        return self._stage(subject.name, kind, shape, (arguments, options), [subject.weights], compute, work)

    def _stage[Output: Evidence](
        self,
        subject: str,
        kind: str,
        shape: type[Output],
        inputs: object,
        sources: Sequence[ModelFiles | Stage[Any]],
        compute: Callable[[], Output],
        work: str,
    ) -> Stage[Output]:
        """A stage that runs a model. Even the size of its micro-batches changes how sums are rounded."""
        versions = [source.version for source in sources if isinstance(source, ModelFiles)]
        needs = [source for source in sources if isinstance(source, Stage)]
        arithmetic = (self.profile.precision, self.profile.micro_batch_tokens)
        return Stage(subject, kind, shape, (inputs, versions, arithmetic), needs, compute, work)

    def _seed(self, subject: Subject) -> int:
        return self.profile.seed if subject.seed is None else subject.seed

    def _folder(self, weights: ModelFiles | Stage[Any]) -> Path:
        return weights.folder if isinstance(weights, ModelFiles) else self._runner.weights(weights)

    def _load(self, weights: ModelFiles | Stage[Any], precision: Precision | None = None) -> Model:
        folder = self._folder(weights)
        # Llama's tokenizer takes over a second to parse, and each model that a run trains has a copy of it.
        key = folder if isinstance(weights, ModelFiles) else _hash_all_but_weights(folder)
        if key not in self._chats:
            self._chats[key] = load_chat(folder)
        runtime = replace(self._runtime, precision=precision or self._runtime.precision)
        return load_model(folder, runtime, self._chats[key])


def _hash_all_but_weights(folder: Path) -> str:
    return hash_files(file for file in folder.rglob("[!.]*") if file.is_file() and file.suffix != ".safetensors")


def _steps(settings: Training, rows: int) -> str:
    return f"{len(settings.learning_rates(rows))} steps on {rows} rows"
