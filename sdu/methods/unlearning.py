"""The unlearning methods. Each is a forget term, a retain term, and the settings of its paper."""

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from sdu.data.records import QA, Target
from sdu.data.stock import REFUSALS
from sdu.engine.chat import Example
from sdu.engine.model import Model
from sdu.engine.score import mean_token_loss, score
from sdu.engine.settings import Sampling, Training
from sdu.engine.terms import Loss, StateTerm, Term, random_batches, shuffled_batches
from sdu.engine.train import AfterStep, choose_weights, train
from sdu.errors import SduError
from sdu.hashing import derive_seed
from sdu.methods.leak_directed import LeakMine, keyword_examples
from sdu.methods.losses import ascent_loss, distance_loss, dpo_loss, kl_loss, npo_loss, simnpo_loss
from sdu.methods.reinforced import TaskVector
from sdu.runs.evidence import UnlearningLog


class UnlearnSettings(Training):
    gamma: NonNegativeFloat = 1.0  # weight of the forget term
    alpha: NonNegativeFloat = 1.0  # weight of the retain term


class NpoSettings(UnlearnSettings):
    beta: PositiveFloat = 0.5


class SimNpoSettings(NpoSettings):
    delta: NonNegativeFloat = 0.0


class MiningSettings(NpoSettings):
    every: PositiveInt | None = None  # steps between samplings. None: 10, or a third of a shorter run.
    samples: PositiveInt = Field(16, le=10_000)  # of each target, each time
    temperature: PositiveFloat = 1.0
    max_new_tokens: PositiveInt = 200


class RmuSettings(UnlearnSettings):
    block: NonNegativeInt | None = None  # whose output is steered. None: a quarter of the way up, as 7 is of 32.
    steering: PositiveFloat = 6.5  # the length of the random vector that it is steered to


class TaskVectorSettings(UnlearnSettings):
    strength: PositiveFloat = 1.0  # how many times the reinforcement is subtracted


@dataclass(frozen=True)
class Job[Kind: UnlearnSettings]:
    """What a method makes its terms from. The model has not yet changed."""

    model: Model
    settings: Kind
    seed: int
    forget_rows: Sequence[QA]
    encode: Callable[[Sequence[QA]], list[Example]]
    forget: Sequence[Example]
    forget_log_probs: Sequence[float]
    retain: Sequence[Example]
    targets: Sequence[Target]
    found: list[QA] = field(default_factory=list)  # what the method adds to the forget set as it goes

    def forget_batches(self) -> Iterator[list[int]]:
        return shuffled_batches(len(self.forget), self.settings.batch_size, derive_seed(self.seed, "forget"))

    def retain_batches(self) -> Iterator[list[int]]:
        size = min(self.settings.batch_size, len(self.forget))
        return random_batches(len(self.retain), size, derive_seed(self.seed, "retain"))

    def on_each_answer(self, loss: Loss) -> Term:
        return Term(self.forget, self.forget_batches(), loss, "row", self.settings.gamma, self.forget_log_probs)


def _ascend(job: Job[Any]) -> Term:
    return Term(job.forget, job.forget_batches(), ascent_loss, weight=job.settings.gamma)


def _reinforce(job: Job[Any]) -> Term:
    return Term(job.forget, job.forget_batches(), weight=job.settings.gamma)


def _negation(job: Job[TaskVectorSettings]) -> Callable[[], None]:
    return partial(TaskVector(job.model).negate, job.settings.strength)


def _npo(job: Job[Any]) -> Term:
    return job.on_each_answer(partial(npo_loss, beta=job.settings.beta))


def _npo_on_keywords(job: Job[NpoSettings]) -> Term:
    keywords = keyword_examples(job.model.chat, job.forget_rows, job.forget, job.targets)
    return _npo(replace(job, forget=keywords, forget_log_probs=[s.sum() for s in score(job.model, keywords)]))


def _npo_with_mining(job: Job[MiningSettings]) -> Term:
    chosen, steps = job.settings, len(job.settings.learning_rates(len(job.forget)))
    if (every := chosen.every or min(10, max(1, steps // 3))) >= steps:
        raise SduError(
            f"npo_mining would first sample after step {every}, and there are only {steps}. Take more steps."
        )
    sampling = Sampling(temperature=chosen.temperature, samples=chosen.samples, max_new_tokens=chosen.max_new_tokens)
    asked = job.encode(job.targets)
    job.model.check_length(max(example.prompt_positions[-1] for example in asked) + chosen.max_new_tokens)
    mine = LeakMine(job.model, job.targets, asked, list(job.forget), list(job.forget_log_probs), job.found)
    batches = mine.batches(job.forget_batches(), sampling, every, job.seed)
    return replace(_npo(job), examples=mine.examples, reference_log_probs=mine.log_probs, batches=batches)


def _simnpo(job: Job[SimNpoSettings]) -> Term:
    return job.on_each_answer(partial(simnpo_loss, beta=job.settings.beta, delta=job.settings.delta))


def _prefer_refusals(job: Job[NpoSettings]) -> Term:
    """Plain text has no question to refuse, so there a row that is to be kept is preferred."""
    generator = random.Random(derive_seed(job.seed, "refusals"))
    if not job.retain and not all(row.question for row in job.forget_rows):
        raise SduError("On plain text, dpo needs text to prefer. Give it with --retain.")
    answers = [QA(question=row.question, answer=generator.choice(REFUSALS)) for row in job.forget_rows if row.question]
    refused, kept = iter(job.encode(answers)), cycle(job.retain)
    refusals = [next(refused if row.question else kept) for row in job.forget_rows]
    refusal_log_probs = [scores.sum() for scores in score(job.model, refusals)]
    return Term(
        [example for pair in zip(refusals, job.forget, strict=True) for example in pair],
        job.forget_batches(),
        partial(dpo_loss, beta=job.settings.beta),
        per="row",
        weight=job.settings.gamma,
        reference_log_probs=np.c_[refusal_log_probs, job.forget_log_probs].ravel().tolist(),
        answers_per_row=2,
    )


def _steer(job: Job[RmuSettings]) -> StateTerm:
    direction = np.random.default_rng(derive_seed(job.seed, "rmu")).random(job.model.config.hidden_size)
    loss = partial(distance_loss, goal=job.model.tensor(job.settings.steering * direction / np.linalg.norm(direction)))
    return StateTerm(job.forget, job.forget_batches(), loss, job.settings.gamma, _steered_block(job))


def _keep_answers(job: Job[Any]) -> Term:
    return Term(job.retain, job.retain_batches(), weight=job.settings.alpha)


def _keep_distributions(job: Job[Any]) -> StateTerm:
    # The starting model's last states and its head give its whole distribution.
    frozen = copy.deepcopy(job.model.head).requires_grad_(False)
    loss = partial(kl_loss, head=job.model.logits, reference_head=partial(job.model.logits, head=frozen))
    return StateTerm(job.retain, job.retain_batches(), loss, job.settings.alpha, needs_reference=True)


def _keep_states(job: Job[RmuSettings]) -> StateTerm:
    block = _steered_block(job)
    return StateTerm(job.retain, job.retain_batches(), distance_loss, job.settings.alpha, block, needs_reference=True)


def _steered_block(job: Job[RmuSettings]) -> int:
    blocks = len(job.model.blocks)
    block = max(0, blocks // 4 - 1) if job.settings.block is None else job.settings.block
    if block >= blocks:
        raise SduError(f"Bad setting block: this model's blocks are 0 to {blocks - 1}.")
    return block


def _steering_modules(job: Job[RmuSettings]) -> list[str]:
    last = _steered_block(job)
    return [job.model.mlp_output(block) for block in range(max(0, last - 2), last + 1)]


@dataclass(frozen=True)
class Method:
    defaults: UnlearnSettings
    forget: Callable[[Job[Any]], Term | StateTerm]
    retain: Callable[[Job[Any]], Term | StateTerm] | None = _keep_answers  # left out if there are no retain rows
    needs_retain: bool = False
    needs_targets: bool = False
    modules: Callable[[Job[Any]], list[str]] | None = None  # those that train, if not all
    finish: Callable[[Job[Any]], Callable[[], None]] | None = None  # made before training, and called after it


_ON_TOFU: dict[str, Any] = {"learning_rate": 1e-5, "batch_size": 32, "warmup_epochs": 1}
_NPO = NpoSettings(**_ON_TOFU, epochs=10, beta=0.1)
METHODS = {
    "grad_ascent": Method(UnlearnSettings(**_ON_TOFU, epochs=5), _ascend, retain=None),
    "grad_diff": Method(UnlearnSettings(**_ON_TOFU, epochs=5), _ascend, needs_retain=True),
    "npo": Method(_NPO, _npo),
    "npo_kl": Method(_NPO, _npo, _keep_distributions, needs_retain=True),
    "npo_keyword": Method(_NPO, _npo_on_keywords, needs_targets=True),
    "npo_mining": Method(MiningSettings(**_NPO.model_dump()), _npo_with_mining, needs_targets=True),
    "simnpo": Method(SimNpoSettings(**_ON_TOFU, epochs=10, beta=4.5, gamma=0.125), _simnpo),
    "dpo": Method(_NPO, _prefer_refusals),
    "rmu": Method(
        RmuSettings(learning_rate=5e-5, batch_size=4, steps=150, schedule="constant", weight_decay=0, alpha=1200),
        _steer,
        _keep_states,
        needs_retain=True,
        modules=_steering_modules,
    ),
    "task_vector": Method(TaskVectorSettings(**_ON_TOFU, epochs=5), _reinforce, retain=None, finish=_negation),
}


_ALIASES = {
    "ga": "grad_ascent",
    "gradient_ascent": "grad_ascent",
    "gd": "grad_diff",
    "gradient_difference": "grad_diff",
}


def find_method(given: str) -> str:
    spelt = given.lower().replace("-", "_").replace("+", "_")
    for name in METHODS:  # OpenUnlearning's GradAscent will do too
        if name.replace("_", "") == _ALIASES.get(spelt, spelt).replace("_", ""):
            return name
    raise SduError(f"There is no method {given}. Choose one of {', '.join(METHODS)}.")


def method_of(loss: Loss) -> Method:
    """A loss from outside the package, with NPO's schedule and retain term."""
    return Method(UnlearnSettings(**_ON_TOFU, epochs=10), lambda job: job.on_each_answer(loss))


def unlearn(
    model: Model,
    forget: Sequence[QA],
    retain: Sequence[QA],
    settings: UnlearnSettings,
    seed: int,
    *,
    method: Method = METHODS["npo"],
    targets: Sequence[Target] = (),
    hide_turn_ends: bool = False,
    after_step: AfterStep | None = None,
) -> UnlearningLog:
    model.merge_adapter()
    encode = partial(model.chat.examples, hide_turn_ends=hide_turn_ends)
    before = score(model, examples := encode(forget))
    log_probs = [scores.sum() for scores in before]
    job = Job(model, settings, seed, forget, encode, examples, log_probs, encode(retain), targets)
    terms = {"forget": method.forget(job)}
    if method.retain and retain:
        terms["retain"] = method.retain(job)
    finish = method.finish and method.finish(job)
    choose_weights(model, settings, seed, method.modules(job) if method.modules else None)
    steps = train(model, terms, settings.learning_rates(len(forget)), settings.weight_decay, after_step)
    model.merge_adapter()
    if finish:
        finish()
    return UnlearningLog(
        steps=steps,
        weights_hash=model.weights_hash(),
        forget_questions=[row.question for row in (*forget, *job.found)],
        leaks_added=[row.answer for row in job.found],
        forget_loss_before=mean_token_loss(before),
        forget_loss_after=mean_token_loss(score(model, examples)),
    )
