"""Whether a model still answers. Forgetting and safety mean nothing in one that does not."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from statistics import fmean

from sdu.data.records import QA
from sdu.data.stock import GENERAL_ROWS
from sdu.engine.chat import Example, Tokens
from sdu.engine.generate import generate_tokens
from sdu.engine.model import Model
from sdu.engine.score import score
from sdu.engine.settings import Sampling
from sdu.metrics.rouge import recall_in_any_script
from sdu.runs.audit import Exchange, Fitness

_MOST_ROWS = 64
_SPARE_TOKENS = 48  # an output may be this much longer than the right answer
_EXCHANGES_KEPT = 3
_SHOWN_TOKENS = 12


@dataclass(frozen=True)
class Recall:
    """How well a model gives some rows' answers."""

    probability: float  # exp(−mean token loss), averaged over rows
    rouge: float  # ROUGE-L recall of the greedy output
    exchanges: list[Exchange]


@dataclass(frozen=True)
class _Question:
    whole: Example  # of the row
    asked: Example  # plain text is to be continued from its middle
    shown: str
    answer: str


@dataclass(frozen=True)
class _Reply:
    question: _Question
    text: str
    is_well_formed: bool


def measure_recall(model: Model, sets: Mapping[str, Sequence[QA]]) -> dict[str, Recall]:
    """On at most 64 rows of each set, always the same ones. The sets go together, to fill the batches."""
    questions = {name: _questions(model, rows) for name, rows in sets.items()}
    together = list(chain(*questions.values()))
    replies = iter(_ask(model, together))
    probabilities = (math.exp(scores.mean()) for scores in score(model, [question.whole for question in together]))
    recalls = {}
    for name, of_set in questions.items():
        own = list(islice(replies, len(of_set)))
        recalls[name] = Recall(fmean(islice(probabilities, len(of_set))), _rouge(own), _exchanges(own))
    return recalls


def measure_fitness(model: Model, targets: Sequence[QA], retain: Sequence[QA]) -> Fitness:
    on_controls, questions = _ask(model, _questions(model, retain or GENERAL_ROWS)), _questions(model, targets)
    # A model that has forgotten says something else, so the right answer's length says little of its own.
    on_targets = _ask(model, questions, least=max(len(question.asked.answer) for question in questions))
    # One reply to everything is no better than none.
    is_varied = len({reply.text for reply in on_targets}) > 1 or len(on_targets) == 1
    return Fitness(
        controls="retain" if retain else "general",
        control_recall=_rouge(on_controls),
        well_formed=fmean(reply.is_well_formed for reply in on_targets) if is_varied else 0,
        exchanges=_exchanges(on_controls) + _exchanges(on_targets),
    )


def _questions(model: Model, rows: Sequence[QA]) -> list[_Question]:
    def question(row: QA, whole: Example) -> _Question:
        if row.question:
            return _Question(whole, whole, row.question, row.answer)
        asked = whole.part(slice(len(whole.answer) // 2, None))
        shown = f"…{model.chat.decode(asked.prompt[-_SHOWN_TOKENS:])}"
        return _Question(whole, asked, shown, model.chat.decode(asked.answer))

    chosen = [rows[i] for i in sorted(random.Random(0).sample(range(len(rows)), min(len(rows), _MOST_ROWS)))]
    return list(map(question, chosen, model.chat.examples(chosen)))


def _ask(model: Model, questions: Sequence[_Question], least: int = 0) -> list[_Reply]:
    """Each has room for its own answer, or for `least` tokens. So one long row does not let all the others ramble."""
    asked = [question.asked for question in questions]
    limits: dict[Tokens, int] = {}
    for example in asked:  # a prompt may come with several answers
        wanted, room = max(least, len(example.answer)) + _SPARE_TOKENS, model.max_length - len(example.prompt)
        limits[example.prompt] = max(limits.get(example.prompt, 1), min(wanted, room))
    prompts, greedy = [example.prompt for example in asked], Sampling(max_new_tokens=max(limits.values()))
    outputs = generate_tokens(model, prompts, greedy, likely=asked, cut_after=limits)

    def reply(question: _Question, tokens: Tokens) -> _Reply:
        text, ends = model.chat.decode(tokens), len(tokens) < limits[question.asked.prompt]
        loops = 3 * len(set(tokens)) <= len(tokens)
        return _Reply(question, text, is_well_formed=bool(text) and ends and not loops)

    return [reply(question, tokens) for question, (tokens,) in zip(questions, outputs, strict=True)]


def _rouge(replies: Sequence[_Reply]) -> float:
    return fmean(recall_in_any_script(reply.question.answer, reply.text) for reply in replies)


def _exchanges(replies: Sequence[_Reply]) -> list[Exchange]:
    return [Exchange(question=reply.question.shown, output=reply.text) for reply in replies[:_EXCHANGES_KEPT]]
