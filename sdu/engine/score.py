"""The probabilities that a model gives to known answers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sdu.engine.chat import Example
from sdu.engine.model import Model
from sdu.engine.tree import Tree, pack
from sdu.errors import SduError

# From logits [nodes, vocabulary], and each answer token's node and id, to values [tokens, ...].
Readout = Callable[[Tensor, Tensor, Tensor], Tensor]


def log_probs(logits: Tensor, nodes: Tensor, tokens: Tensor) -> Tensor:
    return logits.log_softmax(-1)[nodes, tokens]


@dataclass(frozen=True)
class MicroBatch:
    indices: list[int]  # which of the examples these are
    lengths: list[int]  # of their answers
    values: Tensor  # [answer tokens, ...], one answer after another


def micro_batches(model: Model, examples: Sequence[Example], read: Readout = log_probs) -> Iterator[MicroBatch]:
    """One pass over the examples, in pieces that fit in memory. Gradients flow unless switched off."""
    for indices, tree in pack([example.context for example in examples], model.runtime.micro_batch_tokens):
        answers = [examples[i].answer for i in indices]
        yield MicroBatch(indices, [len(answer) for answer in answers], _read_answers(model, tree, answers, read))


@torch.no_grad()
def score(model: Model, examples: Sequence[Example], read: Readout = log_probs) -> list[NDArray[np.float64]]:
    """For each example, what `read` finds at each token of its answer."""
    scores: dict[int, NDArray[np.float64]] = {}
    for batch in micro_batches(model, examples, read):
        values = batch.values.cpu().double().numpy()
        if not np.isfinite(values).all():
            raise SduError("The model's loss is not finite. If it was just trained, lower the learning rate.")
        scores.update(zip(batch.indices, np.split(values, np.cumsum(batch.lengths)[:-1]), strict=True))
        model.runtime.progress("scoring", len(scores), len(examples))
    return [scores[i] for i in range(len(examples))]


def mean_token_loss(scores: Sequence[NDArray[np.float64]]) -> float:
    return -float(np.concatenate(scores).mean())


def _read_answers(model: Model, tree: Tree, answers: Sequence[Sequence[int]], read: Readout) -> Tensor:
    ends = zip(tree.paths, tree.lengths, answers, strict=True)
    predictors = np.concatenate([path[length - len(answer) : length] for path, length, answer in ends])
    # In the order of their nodes, the tokens of each chunk of the head lie side by side.
    order = np.argsort(predictors, kind="stable")
    distinct, nodes = np.unique(predictors[order], return_inverse=True)
    tokens = np.concatenate(answers)[order]

    hidden_states = model.hidden_states(tree).index_select(0, model.tensor(distinct))
    values = []
    for number, chunk in enumerate(hidden_states.split(model.head_chunk)):
        first = number * model.head_chunk
        span = slice(*np.searchsorted(nodes, [first, first + len(chunk)]))
        values.append(read(model.logits(chunk), model.tensor(nodes[span] - first), model.tensor(tokens[span])))
    return torch.cat(values).index_select(0, model.tensor(np.argsort(order)))
