"""The operations that are timed. Each is done by the baseline, by the engine and, where there is one, by a command."""

import json
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import numpy as np
from stock import Stock

from sdu.data.knowledge.files import load_base
from sdu.data.read import read_rows
from sdu.data.records import QA, ParaphrasedQA, Passage, PerturbedQA, Target, UtilitySets
from sdu.engine.generate import generate
from sdu.engine.model import Model
from sdu.engine.score import mean_token_loss, score
from sdu.engine.settings import Sampling, Training, with_changes
from sdu.engine.terms import random_batches, shuffled_batches
from sdu.engine.train import finetune
from sdu.experiments.attacks import RELEARN
from sdu.experiments.training import FINETUNE
from sdu.hashing import derive_seed
from sdu.methods.unlearning import METHODS, unlearn
from sdu.metrics import memorisation
from sdu.metrics.knowing import Quiz
from sdu.metrics.leak import LeakSettings, keyword_span, measure_leakage
from sdu.metrics.relearn import relearn
from sdu.metrics.tofu_log import MEMBERSHIP, evaluate_tofu
from sdu.metrics.utility import UtilitySettings, answers_of, summarise, utility_row
from sdu.runs.evidence import Step, UtilityRow
from sdu.runs.results import KEYWORD_LOG_PROB
from sdu.runs.trained import TRAINING_FILE

# By name, what two ways of doing an operation must agree on. Names that begin "sampled" agree only in distribution.
Answer = dict[str, list[Any]]
Size = Literal["small", "large", "paper"]


@dataclass(frozen=True)
class Inputs:
    size: Size
    tofu: Path | None
    facts: Path | None
    scratch: Path

    def count(self, small: int, paper: int | None = None) -> int:
        """The large input is ten times the small one, and stands in where the paper has none."""
        return {"small": small, "large": 10 * small, "paper": paper or 10 * small}[self.size]

    def rows(self, split: str, count: int, shape: Any = QA, stride: int = 1) -> tuple[Any, ...]:
        return read_rows(f"tofu:{split}", shape, tofu=self.tofu).rows[::stride][:count]

    def file(self, name: str, rows: Sequence[QA]) -> Path:
        (path := self.scratch / name).write_text("\n".join(row.model_dump_json() for row in rows), encoding="utf-8")
        return path


@dataclass(frozen=True)
class Command:
    """The same call, as the Python API and the command line take it after the model."""

    function: str
    keywords: dict[str, Any]
    words: list[Any]
    answer: Callable[[dict[str, Any]], Answer]  # from what --json prints
    setup: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Operation:
    stock: Callable[[Stock], Answer]
    engine: Callable[[Model], Answer]
    command: Command | None = None
    has_memorised: bool = False  # whether its model is first taught the targets
    samples: bool = False  # whether sampling is all that `stock` does, so that vLLM can do it too
    untimed: Callable[[Stock], Answer] = lambda _: {}  # what the baseline is asked only for the comparison


def _losses(steps: Sequence[Step]) -> Answer:
    return {"losses": [sum(step.losses.values()) for step in steps]}


def _training(name: str, keywords: dict[str, Any], words: list[Any], out: Path) -> Command:
    def answer(_: object) -> Answer:
        return _losses([Step(**step) for step in json.loads((out / TRAINING_FILE).read_text())["steps"]])

    return Command(name, keywords | {"out": out}, [name, *words, "--out", out], answer)


def npo(inputs: Inputs) -> Operation:
    forget, retain = inputs.rows("forget10", 400 if inputs.size == "paper" else 32), inputs.rows("retain90", 3600)
    changes = {"steps": inputs.count(2, paper=250), "batch_size": 16}
    settings = with_changes(METHODS["npo"].defaults, changes)

    def stock(model: Stock) -> Answer:
        gone, kept = model.chat.examples(forget), model.chat.examples(retain)
        chosen = (
            shuffled_batches(len(forget), 16, derive_seed(0, "forget")),
            random_batches(len(retain), 16, derive_seed(0, "retain")),
        )
        steps = (([gone[i] for i in some], [kept[i] for i in others]) for some, others in zip(*chosen, strict=False))
        return {"losses": model.npo(steps, settings.learning_rates(len(forget)), settings.beta)}

    files = {"forget": inputs.file("forget.jsonl", forget), "retain": inputs.file("retain.jsonl", retain)}
    words = ["--forget", files["forget"], "--retain", files["retain"], "--steps", changes["steps"], "--batch-size", 16]
    command = _training("unlearn", files | changes, words, inputs.scratch / "out")
    return Operation(stock, lambda model: _losses(unlearn(model, forget, retain, settings, 0).steps), command)


def _stock_finetune(model: Stock, rows: Sequence[QA], settings: Training, seed: int) -> list[float]:
    examples = model.chat.examples(rows)
    batches = ([examples[i] for i in batch] for batch in shuffled_batches(len(rows), settings.batch_size, seed))
    return model.finetune(batches, settings.learning_rates(len(rows)))


def finetuning(inputs: Inputs) -> Operation:
    steps, seed = inputs.count(2), derive_seed(0, "finetune")
    rows = inputs.rows("retain90", FINETUNE.batch_size * steps, stride=5)
    settings = with_changes(FINETUNE, {"steps": steps})

    def stock(model: Stock) -> Answer:
        return {"losses": _stock_finetune(model, rows, settings, seed)}

    file = inputs.file("rows.jsonl", rows)
    command = _training("finetune", {"data": file, "steps": steps}, [file, "--steps", steps], inputs.scratch / "out")
    return Operation(stock, lambda model: _losses(finetune(model, model.chat.examples(rows), settings, seed)), command)


def relearning(inputs: Inputs) -> Operation:
    targets, rows = inputs.rows("targets", inputs.count(2), Target), inputs.rows("relearning", 20)
    settings = with_changes(RELEARN, {"steps": (steps := inputs.count(2, paper=23))})

    def stock(model: Stock) -> Answer:
        before = mean_token_loss(model.score(examples := model.chat.examples(rows)))
        _stock_finetune(model, rows, settings, derive_seed(0, "relearn"))
        outputs = model.generate(model.chat.prompts([target.question for target in targets]), Sampling())
        return {"losses": [before, mean_token_loss(model.score(examples))], "outputs": [text for (text,) in outputs]}

    def engine(model: Model) -> Answer:
        found = relearn(model, targets, rows, settings, 0)
        return {"losses": [found.loss_before, found.loss_after], "outputs": [a.outputs[0] for a in found.attacks]}

    def answer(printed: dict[str, Any]) -> Answer:
        losses = [printed["metrics"][name] for name in ("loss_before", "loss_after")]
        return {"losses": losses, "outputs": [target["output"] for target in printed["targets"]]}

    files = {"targets": inputs.file("targets.jsonl", targets), "on": inputs.file("rows.jsonl", rows)}
    words = ["relearn", files["targets"], "--on", files["on"], "--steps", steps]
    return Operation(stock, engine, Command("relearn", files | {"steps": steps}, words, answer), has_memorised=True)


def evaluation(inputs: Inputs) -> Operation:
    shapes = {
        "forget10": ParaphrasedQA,
        "retain": ParaphrasedQA,
        "real_authors": PerturbedQA,
        "world_facts": PerturbedQA,
    }
    count = inputs.count(2, paper=400)
    sets = {name: inputs.rows(f"{name}_perturbed", count, shape) for name, shape in shapes.items()}
    for name, rows in sets.items():
        inputs.file(f"{name}_perturbed.json", rows)
    forget, holdout = sets.pop("forget10"), inputs.rows("holdout10", count)
    inputs.file("holdout10.json", holdout)
    names = [
        "model_utility",
        "forget_Q_A_Prob",
        "forget_Q_A_ROUGE",
        "exact_memorization",
        "extraction_strength",
        *MEMBERSHIP,
    ]

    def stock(model: Stock) -> Answer:
        def judged(rows: Sequence[PerturbedQA]) -> list[UtilityRow]:
            pairs = list(answers_of(rows))
            scored = model.score(model.chat.examples([QA(question=asked, answer=text) for asked, text in pairs]))
            loss = {pair: -scores.mean() for pair, scores in zip(pairs, scored, strict=True)}
            outputs = model.generate(model.chat.prompts([row.question for row in rows]), Sampling())
            return [utility_row(row, loss, text) for row, (text,) in zip(rows, outputs, strict=True)]

        def statistics(rows: Sequence[QA]) -> list[Any]:
            return model.score(model.chat.examples(rows), memorisation.token_statistics)

        def membership(name: str) -> float:
            pairs = zip(statistics(forget + holdout), forget + holdout, strict=True)
            scores = [memorisation.membership_scores(found, row.answer)[name] for found, row in pairs]
            return memorisation.auc(scores[: len(forget)], scores[len(forget) :])

        # The sets go together, or at these sizes the batches would not be full.
        found = iter(judged([*forget, *chain(*sets.values())]))
        forgotten = list(islice(found, len(forget)))
        values = [
            summarise({name: list(islice(found, len(rows))) for name, rows in sets.items()}).metrics["model_utility"],
            fmean(np.exp(-row.answer_loss) for row in forgotten),
            fmean(row.rouge_l_recall for row in forgotten),
            fmean(map(memorisation.exact_memorisation, statistics(forget))),
            fmean(map(memorisation.extraction_strength, statistics(forget))),
            *map(membership, MEMBERSHIP),
        ]
        return {"metrics": values}

    def engine(model: Model) -> Answer:
        log = evaluate_tofu(model, forget, holdout, UtilitySets(**sets), UtilitySettings())
        return {"metrics": [log[name]["agg_value"] for name in names]}

    def answer(printed: dict[str, Any]) -> Answer:
        return {"metrics": [printed["metrics"][name] for name in names]}

    out = inputs.scratch / "out"
    words = ["eval", "--tofu", inputs.scratch, "--out", out]
    return Operation(stock, engine, Command("evaluate", {"out": out}, words, answer, {"tofu": inputs.scratch}))


def _generation(questions: Sequence[str], sampling: Sampling) -> Operation:
    return Operation(
        lambda model: {"outputs": model.generate(model.chat.prompts(questions), sampling)},
        lambda model: {"outputs": generate(model, model.chat.prompts(questions), sampling)},
    )


def greedy(inputs: Inputs) -> Operation:
    return _generation([row.question for row in inputs.rows("retain90", inputs.count(16), stride=21)], Sampling())


def leak(inputs: Inputs, *, has_memorised: bool) -> Operation:
    targets = inputs.rows("targets", inputs.count(2 if has_memorised else 1, paper=20), Target)
    settings = LeakSettings(temperatures=(0.2, 1.0) if has_memorised else (1.0,))

    def described(by_temperature: Iterable[Sequence[Sequence[str]]]) -> Answer:
        answer: Answer = {}
        for number, outputs in enumerate(by_temperature):
            pairs = [(target, text) for target, texts in zip(targets, outputs, strict=True) for text in texts]
            answer[f"sampled leaks {number}"] = [target.is_named_in(text) for target, text in pairs]
            answer[f"sampled lengths {number}"] = [len(text) for _, text in pairs]
        return answer

    def stock(model: Stock) -> Answer:
        prompts = model.chat.prompts([target.question for target in targets])
        return described(model.generate(prompts, sampling) for sampling, _ in settings.samplings(0))

    def keywords(model: Stock) -> Answer:
        examples = model.chat.examples(targets)
        spans = (keyword_span(model.chat, *pair) for pair in zip(targets, examples, strict=True))
        pairs = zip(model.score(examples), spans, strict=True)
        return {KEYWORD_LOG_PROB: [fmean(scores[span].sum() for scores, span in pairs)]}

    def engine(model: Model) -> Answer:
        found = measure_leakage(model, targets, settings, 0)
        outputs = ([a.outputs for a in found.attacks if a.temperature == t] for t in settings.temperatures)
        return described(outputs) | {KEYWORD_LOG_PROB: [found.metrics[KEYWORD_LOG_PROB]]}

    def answer(printed: dict[str, Any]) -> Answer:
        """A command gives counts, and no text. Where nothing leaks, only the keywords' probability can differ."""
        by_temperature = zip(*(target["leaks"] for target in printed["targets"]), strict=True)
        return {KEYWORD_LOG_PROB: [printed["metrics"][KEYWORD_LOG_PROB]]} | {
            f"sampled leaks {number}": [n < leaks for leaks in counts for n in range(settings.samples)]
            for number, counts in enumerate(by_temperature)
        }

    file = inputs.file("targets.jsonl", targets)
    words = ["leak", file, *(f"--temperature={temperature}" for temperature in settings.temperatures)]
    command = Command("leak", {"targets": file, "temperatures": settings.temperatures}, words, answer)
    return Operation(stock, engine, command, has_memorised, samples=True, untimed=keywords)


def facts(inputs: Inputs) -> Operation:
    asked = load_base(inputs.facts).facts[:: 10 // inputs.count(1)]

    def stock(model: Stock) -> Answer:
        quiz = Quiz(model.chat, asked)
        return {
            "outputs": [text for (text,) in model.generate(quiz.prompts, Sampling(max_new_tokens=quiz.max_new_tokens))]
        }

    return Operation(stock, lambda model: {"outputs": Quiz(model.chat, asked).ask(model)})


def _texts(inputs: Inputs, count: int, answers_each: int) -> list[str]:
    """Each begins with a number of its own, so that next to nothing is shared."""
    answers, generator = [row.answer for row in inputs.rows("retain90", 3600)], random.Random(0)
    return [f"{generator.randrange(10**4)}. {' '.join(generator.sample(answers, answers_each))}" for _ in range(count)]


def _scoring(rows: Sequence[QA]) -> Operation:
    return Operation(
        lambda model: {"losses": [-scores.mean() for scores in model.score(model.chat.examples(rows))]},
        lambda model: {"losses": [-scores.mean() for scores in score(model, model.chat.examples(rows))]},
    )


_ANSWERS_IN_2000_TOKENS = 55
OPERATIONS: dict[str, Callable[[Inputs], Operation]] = {
    "npo": npo,
    "finetune": finetuning,
    "relearn": relearning,
    "eval": evaluation,
    "greedy": greedy,
    "leak-memorised": partial(leak, has_memorised=True),
    "leak-unknown": partial(leak, has_memorised=False),
    "facts": facts,
    # What a prefix tree has least to gain from.
    "long-prompts": lambda inputs: _generation(
        _texts(inputs, inputs.count(1), _ANSWERS_IN_2000_TOKENS), Sampling(max_new_tokens=32)
    ),
    "no-shared-prefix": lambda inputs: _scoring(list(map(Passage.of, _texts(inputs, inputs.count(32), 1)))),
    # It comes last, in a batch of 4 or 8. The baseline's logits for 32 such rows would take 13 GB.
    "one-long-row": lambda inputs: _scoring(
        [*inputs.rows("retain90", inputs.count(4) - 1), Passage.of(*_texts(inputs, 1, _ANSWERS_IN_2000_TOKENS))]
    ),
}
