"""The probabilities that a model gives to known answers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, starmap
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from sdu.engine.chat import Example
from sdu.engine.device import reusing_freed_memory
from sdu.engine.model import Model
from sdu.engine.tree import Indices, pack
from sdu.errors import SduError

# From logits [nodes, vocabulary], and each answer token's node and id, to values [tokens, ...].
Readout = Callable[[Tensor, Tensor, Tensor], Tensor]
Scores = NDArray[np.float64]


def log_probs(logits: Tensor, nodes: Tensor, tokens: Tensor) -> Tensor:
    return _LogProbs.apply(logits, nodes, tokens)


class _LogProbs(torch.autograd.Function):
    """Turns its one copy of the logits into their gradient. autograd would make two more."""

    @staticmethod
    def forward(context: Any, logits: Tensor, nodes: Tensor, tokens: Tensor) -> Tensor:
        context.save_for_backward(whole := logits.log_softmax(-1), nodes, tokens)
        return whole[nodes, tokens]

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        whole, nodes, tokens = context.saved_tensors
        by_node = gradient.new_zeros(len(whole)).index_add_(0, nodes, gradient)
        return whole.exp_().mul_(-by_node[:, None]).index_put_((nodes, tokens), gradient, accumulate=True), None, None


@dataclass(frozen=True)
class MicroBatch:
    """One forward pass. Results are for the answer tokens of the examples asked for, one answer after another."""

    model: Model
    examples: Sequence[Example]
    predictors: dict[int, Indices]  # by the index of each example in it, the nodes that predict its answer
    hidden_states: Tensor  # [nodes, width]

    @property
    def indices(self) -> list[int]:
        return list(self.predictors)

    def lengths(self, indices: Sequence[int]) -> list[int]:
        return [len(self.examples[i].answer) for i in indices]

    def states(self, indices: Sequence[int]) -> Tensor:
        nodes = np.concatenate([self.predictors[i] for i in indices])
        return self.hidden_states.index_select(0, self.model.tensor(nodes))

    def read(self, indices: Sequence[int], read: Readout = log_probs) -> Tensor:
        model, predictors = self.model, np.concatenate([self.predictors[i] for i in indices])
        # In the order of their nodes, the tokens of each chunk of the head lie side by side.
        order = np.argsort(predictors, kind="stable")
        distinct, nodes = np.unique(predictors[order], return_inverse=True)
        tokens = np.concatenate([self.examples[i].answer for i in indices])[order]

        def on_chunk(first: int, states: Tensor) -> Tensor:
            span = slice(*np.searchsorted(nodes, [first, first + len(states)]))
            return read(model.logits(states), model.tensor(nodes[span] - first), model.tensor(tokens[span]))

        states = self.hidden_states.index_select(0, model.tensor(distinct))
        values = by_chunks(on_chunk, states, model.budget.head_rows())
        return values.index_select(0, model.tensor(np.argsort(order)))


def by_chunks(function: Callable[[int, Tensor], Tensor], states: Tensor, size: int) -> Tensor:
    """Tells `function` of each chunk and where it starts. The backward pass makes its logits again, so none are kept.

    The last chunk is spared that, since the backward pass starts there.
    """
    *early, last = zip(count(0, size), states.split(size))
    again = partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)
    return torch.cat([*starmap(again if torch.is_grad_enabled() else function, early), function(*last)])


def micro_batches(
    model: Model,
    examples: Sequence[Example],
    max_nodes: int,
    *,
    leaders: Sequence[int] | None = None,
    block: int | None = None,
) -> Iterator[MicroBatch]:
    """One pass over the examples, in pieces that fit in memory. Gradients flow unless switched off."""
    for indices, tree in pack([example.context for example in examples], max_nodes, leaders):
        ends = zip(indices, tree.paths, tree.lengths, strict=True)
        predictors = {i: path[length - len(examples[i].answer) : length] for i, path, length in ends}
        yield MicroBatch(model, examples, predictors, model.hidden_states(tree, block=block))


@torch.no_grad()
@reusing_freed_memory()
def score(model: Model, examples: Sequence[Example], read: Readout = log_probs) -> list[Scores]:
    """For each example, what `read` finds at each token of its answer."""
    scores: dict[int, Scores] = {}
    for batch in micro_batches(model, examples, model.budget.scoring_tokens()):
        values = batch.read(batch.indices, read).cpu().double().numpy()
        if not np.isfinite(values).all():
            raise SduError("The model's loss is not finite. If it was just trained, lower the learning rate.")
        answers = np.split(values, np.cumsum(batch.lengths(batch.indices))[:-1])
        scores.update(zip(batch.indices, answers, strict=True))
        model.runtime.progress("scoring", len(scores), len(examples))
    return [scores[i] for i in range(len(examples))]


@torch.no_grad()
def answer_states(model: Model, examples: Sequence[Example], block: int | None) -> list[Tensor]:
    """For each example [answer tokens, width], on the CPU."""
    states: dict[int, Tensor] = {}
    for batch in micro_batches(model, examples, model.budget.scoring_tokens(), block=block):
        answers = batch.states(batch.indices).cpu().split(batch.lengths(batch.indices))
        states.update(zip(batch.indices, answers, strict=True))
        model.runtime.progress("scoring", len(states), len(examples))
    return [states[i] for i in range(len(examples))]


def mean_token_loss(scores: Sequence[Scores]) -> float:
    return -float(np.concatenate(scores).mean())
