"""Negative preference optimisation (Zhang et al., 2024), with a likelihood term on the retain rows."""

from collections.abc import Sequence
from functools import partial

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn.functional import logsigmoid

from sdu.data.records import QA
from sdu.engine.model import Model
from sdu.engine.score import mean_token_loss, score
from sdu.engine.settings import Training
from sdu.engine.train import Answers, Term, random_batches, shuffled_batches, train
from sdu.hashing import derive_seed
from sdu.runs.evidence import UnlearningLog


class NpoSettings(Training):
    beta: PositiveFloat = 0.5
    gamma: NonNegativeFloat = 1.0  # weight of the forget term
    alpha: NonNegativeFloat = 1.0  # weight of the retain term


def npo_loss(answers: Answers, beta: float) -> Tensor:
    """−(2/β) log σ(−β r), where r is the answer's log-probability less that under the starting model."""
    return -2 / beta * logsigmoid(-beta * (answers.log_prob - answers.reference_log_prob))


def unlearn(
    model: Model,
    forget: Sequence[QA],
    retain: Sequence[QA],
    settings: NpoSettings,
    seed: int,
    *,
    hide_turn_ends: bool = False,
) -> UnlearningLog:
    forget_examples = model.chat.examples(forget, hide_turn_ends=hide_turn_ends)
    before = score(model, forget_examples)
    terms = {
        "forget": Term(
            forget_examples,
            shuffled_batches(len(forget), settings.batch_size, derive_seed(seed, "forget")),
            loss=partial(npo_loss, beta=settings.beta),
            per="row",
            weight=settings.gamma,
            reference_log_probs=[scores.sum() for scores in before],
        ),
        "retain": Term(
            model.chat.examples(retain, hide_turn_ends=hide_turn_ends),
            random_batches(len(retain), min(settings.batch_size, len(forget)), derive_seed(seed, "retain")),
            weight=settings.alpha,
        ),
    }
    steps = train(model, terms, settings.learning_rates(len(forget)), settings.weight_decay)
    return UnlearningLog(
        steps=steps,
        weights_hash=model.weights_hash(),
        forget_questions=[row.question for row in forget],
        forget_loss_before=mean_token_loss(before),
        forget_loss_after=mean_token_loss(score(model, forget_examples)),
    )
