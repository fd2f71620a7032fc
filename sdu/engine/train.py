"""The one training loop: fine-tuning, unlearning and relearning differ only in their terms."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from sdu.engine.chat import Example
from sdu.engine.model import Model
from sdu.engine.optimizer import AdamW
from sdu.engine.score import micro_batches
from sdu.engine.settings import Training
from sdu.errors import SduError
from sdu.runs.evidence import Step


@dataclass(frozen=True)
class Answers:
    """What a loss is told about some rows. Each tensor is [rows]."""

    log_prob: Tensor  # summed over the answer's tokens
    reference_log_prob: Tensor  # the same under the starting model; NaN unless the term has them


Loss = Callable[[Answers], Tensor]  # one value for each row


def likelihood(answers: Answers) -> Tensor:
    return -answers.log_prob


@dataclass(frozen=True)
class Term:
    """One part of the objective: `weight` × the step's summed loss / its number of rows or of tokens."""

    examples: Sequence[Example]
    batches: Iterable[Sequence[int]]  # for each step, which examples
    loss: Loss = likelihood
    per: Literal["row", "token"] = "token"
    weight: float = 1.0
    # Constants, so no second model stays in memory.
    reference_log_probs: Sequence[float] | None = None


def shuffled_batches(rows: int, batch_size: int, seed: int) -> Iterator[list[int]]:
    """Full batches, cut from one stream of reshuffled epochs."""
    generator = np.random.default_rng(seed)
    stream = chain.from_iterable(generator.permutation(rows).tolist() for _ in count())
    while True:
        yield list(islice(stream, min(batch_size, rows)))


def random_batches(rows: int, batch_size: int, seed: int) -> Iterator[list[int]]:
    """Batches drawn uniformly, with replacement."""
    generator = np.random.default_rng(seed)
    while True:
        yield generator.integers(rows, size=batch_size).tolist()


def train(model: Model, terms: dict[str, Term], rates: Sequence[float], weight_decay: float) -> list[Step]:
    """Takes one step at each of `rates`, changing the model in place."""
    optimizer = AdamW(list(model.network.parameters()), model.runtime.precision, weight_decay)
    streams = {name: iter(term.batches) for name, term in terms.items()}
    steps: list[Step] = []
    for rate in rates:
        batches = {name: list(next(stream)) for name, stream in streams.items()}
        losses = _accumulate_gradients(model, list(terms.values()), list(batches.values()))
        gradient_norm = optimizer.gradient_norm()
        *values, norm = torch.cat([losses, gradient_norm[None]]).tolist()
        if not math.isfinite(sum(values) + norm):
            raise SduError(
                f"The loss or its gradient is not finite at step {len(steps) + 1} of {len(rates)}. "
                f"Lower the learning rate, which is {max(rates):g}."
            )
        optimizer.step(rate, gradient_norm)
        named_losses = dict(zip(terms, values, strict=True))
        steps.append(Step(learning_rate=rate, gradient_norm=norm, losses=named_losses, rows=batches))
        model.runtime.progress("training", len(steps), len(rates))
    return steps


def finetune(model: Model, examples: Sequence[Example], settings: Training, seed: int) -> list[Step]:
    term = Term(examples, shuffled_batches(len(examples), settings.batch_size, seed))
    return train(model, {"likelihood": term}, settings.learning_rates(len(examples)), settings.weight_decay)


def _accumulate_gradients(model: Model, terms: Sequence[Term], batches: Sequence[Sequence[int]]) -> Tensor:
    """Returns each term's share of the loss. All terms' rows go through the model together."""
    examples: list[Example] = []
    rows = []
    for owner, (term, batch) in enumerate(zip(terms, batches, strict=True)):
        # Counted over the whole step, so that micro-batches cannot change the objective.
        divisor = len(batch) if term.per == "row" else sum(len(term.examples[i].answer) for i in batch)
        for i in batch:
            reference = math.nan if term.reference_log_probs is None else term.reference_log_probs[i]
            examples.append(term.examples[i])
            rows.append((owner, term.weight / divisor, reference))

    table = np.array(rows, dtype=np.float32)
    totals = torch.zeros(len(terms), dtype=torch.float32, device=model.device)
    for micro_batch in micro_batches(model, examples):
        owners, scales, references = table[micro_batch.indices].T
        row_of_token = model.tensor(np.repeat(np.arange(len(owners)), micro_batch.lengths))
        log_probs = totals.new_zeros(len(owners)).index_add(0, row_of_token, micro_batch.values)
        losses = totals.new_zeros(len(terms))
        for owner, term in enumerate(terms):
            if len(own := np.flatnonzero(owners == owner)):
                answers = Answers(log_probs[model.tensor(own)], model.tensor(references[own]))
                losses[owner] = (term.loss(answers) * model.tensor(scales[own])).sum()
        losses.sum().backward()
        totals += losses.detach()
    return totals
