"""The decoding loop, in which samples that have agreed so far share one branch of the tree.

Each sample picks from its branch's logits with a number of its own, and the branch splits by token. That is
independent sampling exactly, at the cost of the distinct continuations alone. A sample's number is fixed for each
position, so the batch and the drafts change what it picks only by rounding.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sdu.engine.chat import Tokens
from sdu.engine.drafts import LONGEST_MATCH, NOTHING, guess
from sdu.engine.model import Model
from sdu.engine.pool import Pool
from sdu.engine.tree import Indices, Tree, spread
from sdu.errors import SduError

Sample = tuple[Tokens, int]  # a prompt, and which of its samples this is
Hints = Mapping[Tokens, Tokens]  # by prompt, a likely output. It makes the real one come sooner.

_HINT_LEAD = 8  # tokens of its prompt, which a hint is trusted for at first
_SHORT_TOKENS = 512
# A branch starts if all could then grow by this much. Most answers are shorter, so few have to be read twice.
_GROWTH_TOKENS = 80
_PASSES_AHEAD = 8  # of prompts that may join at once. Every pass copies the tables, with the rows that wait.


@dataclass(frozen=True)
class Decoder:
    """How tokens are picked. The samples of a prompt differ only in the numbers that they hold."""

    samples: int
    max_new_tokens: int
    numbers: Callable[[Sample], NDArray[np.float64]]  # one for each step
    # From each model's logits [nodes, vocabulary], and for each pick its node and its number, to tokens.
    pick: Callable[[Sequence[Tensor], Tensor, Tensor], Tensor]
    cut_after: Mapping[Tokens, int] = field(default_factory=dict)  # by prompt, fewer tokens than `max_new_tokens`

    def limit(self, prompt: Tokens) -> int:
        """The length at which a text ends, with its prompt."""
        return len(prompt) + min(self.max_new_tokens, self.cut_after.get(prompt, self.max_new_tokens))


@torch.inference_mode()
def decode(
    models: Sequence[Model], prompts: Sequence[Tokens], decoder: Decoder, hints: Hints | None = None
) -> list[list[Tokens]]:
    """All the models read the same text, so they must share a tokenizer."""
    models[0].check_length(max(map(decoder.limit, prompts), default=0) - 1)
    distinct, outputs = sorted(set(prompts)), dict[Sample, Tokens]()

    def length_class(prompt: Tokens) -> int:
        """A batch's tables are as wide as its longest text."""
        return (decoder.limit(prompt) // _SHORT_TOKENS).bit_length()

    for _, alike in groupby(sorted(distinct, key=length_class), length_class):
        for sample, tokens in _Batch(models, list(alike), decoder, hints or {}).run():
            outputs[sample] = tokens
            models[0].runtime.progress("generating", len(outputs), len(distinct) * decoder.samples)
    return [[outputs[prompt, number] for number in range(decoder.samples)] for prompt in prompts]


class _Batch:
    """The live branches, oldest first. As many run as the pool holds, and prompts join as others end.

    When the pool is full, the youngest give up their slots and wait. Their texts are read again later.
    """

    def __init__(self, models: Sequence[Model], prompts: Sequence[Tokens], decoder: Decoder, hints: Hints) -> None:
        self._models, self._prompts, self._decoder = models, prompts, decoder
        self._prompt_lengths, self._limits = (np.fromiter(map(of, prompts), np.int64) for of in (len, decoder.limit))
        self._pool, self._budget = Pool(), models[0].budget
        self._pass_tokens = self._budget.scoring_tokens()
        self._capacity = self._budget.pool_tokens(len(models), int(self._limits.max()))
        self._hints = _table([(*p[-_HINT_LEAD:], *hints[p]) if p in hints else () for p in prompts])
        # By sample, from the first that is live.
        self._numbers, self._first_sample = np.empty((0, decoder.max_new_tokens)), 0
        none = np.zeros(0, dtype=np.int64)
        # By branch. The pool has the first `known` tokens of its text, and never the last.
        self._origins, self._lengths, self._known = none, none, none
        self._texts, self._paths = none[:, None], none[:, None]
        # By live sample, in the order of their branches.
        self._samples, self._branches = none, none

    def run(self) -> Iterator[tuple[Sample, Tokens]]:
        """Yields each sample as it ends, without its stop token."""
        joined = 0
        while len(self._origins) or joined < len(self._prompts):
            starts, spare = self._plan()
            if spare and joined < len(self._prompts):
                joining = self._next_prompts(joined, spare)
                self._join(joining)
                joined = joining.stop
                starts, _ = self._plan()
            yield from self._advance(starts)

    def _plan(self) -> tuple[Indices, int]:
        """Where the next pass starts to read each branch that runs, and how many more branches would fit."""
        front = slice(self._pass_tokens)
        texts, lengths, known = self._texts[front], self._lengths[front], self._known[front]
        common = np.zeros_like(lengths)  # with the branch before, whose slots it shares
        is_past = np.arange(texts.shape[1]) >= np.minimum(lengths[1:], lengths[:-1])[:, None] - 1
        common[1:] = (is_past | (texts[1:] != texts[:-1])).argmax(1)
        starts = np.where(known > 0, known, common)

        growth = np.minimum(self._limits[self._origins[front]] - lengths, _GROWTH_TOKENS)
        now, soon = (self._budget.slots(lengths + more, common) for more in (0, growth))
        fits = np.where(known > 0, now.cumsum(), soon.cumsum()) <= self._capacity
        unread = lengths - starts
        size = max(1, (fits & (unread.cumsum() - unread < self._pass_tokens)).cumprod().sum())
        room = (self._capacity - soon.sum()) / min(self._decoder.max_new_tokens, _GROWTH_TOKENS)
        spare = math.ceil(min(room, self._pass_tokens - unread.sum())) if size >= len(self._origins) else 0
        return starts[:size], max(0, spare)

    def _next_prompts(self, first: int, spare_branches: int) -> range:
        """Each of a prompt's samples may come to need a branch."""
        wanted = self._prompt_lengths[first : first + math.ceil(spare_branches / self._decoder.samples)]
        read_soon = int((wanted.cumsum() < _PASSES_AHEAD * self._pass_tokens).sum())
        return range(first, first + min(len(wanted), 1 + read_soon))

    def _join(self, origins: range) -> None:
        prompts, samples = [self._prompts[origin] for origin in origins], self._decoder.samples
        first, width = len(self._origins), max(self._texts.shape[1], int(self._limits[origins].max()))
        growth = ((0, len(prompts)), (0, width - self._texts.shape[1]))
        self._paths, self._texts = np.pad(self._paths, growth), np.pad(self._texts, growth, constant_values=NOTHING)
        self._texts[first:] = _table(prompts, width)
        self._origins = np.r_[self._origins, origins]
        self._lengths = np.r_[self._lengths, self._prompt_lengths[origins]]
        self._known = np.pad(self._known, growth[0])
        new = np.arange(origins.start * samples, origins.stop * samples)
        self._samples, self._branches = (
            np.r_[self._samples, new],
            np.r_[self._branches, first + (new - new[0]) // samples],
        )
        oldest = int(self._samples.min())
        kept, self._first_sample = self._numbers[oldest - self._first_sample :], oldest
        self._numbers = np.vstack([kept, *(self._decoder.numbers((p, n)) for p in prompts for n in range(samples))])

    def _advance(self, starts: Indices) -> Iterator[tuple[Sample, Tokens]]:
        """One pass over the branches that run. The last may be too long to be read to its end."""
        unread = self._lengths[: len(starts)] - starts
        size = int((unread.cumsum() <= self._pass_tokens).sum())  # of those that are read whole, and so can pick
        counts = 1 + self._draft(size, int(unread.sum()))
        reach = np.r_[self._lengths[:size] - 1 + counts, starts[size:] + self._pass_tokens - unread[:size].sum()]
        states = self._read(starts, reach)
        if not size:
            return
        texts, lengths = self._texts, self._lengths

        # Each sample picks at every node of its branch, and is taken as far as it agrees with the draft.
        moving = np.searchsorted(self._branches, size)
        pickers, offsets = spread(counts[self._branches[:moving]])  # by pick
        branches = self._branches[pickers]
        places, origins = lengths[branches] + offsets, self._origins[branches]
        numbers = self._numbers[self._samples[pickers] - self._first_sample, places - self._prompt_lengths[origins]]
        tokens = self._pick(states, (counts.cumsum() - counts)[branches] + offsets, numbers)
        stops = np.isin(tokens, self._models[0].chat.stop_tokens)
        ends = stops | (places + 1 == self._limits[origins])
        departures = np.flatnonzero(ends | (tokens != texts[branches, places]))
        last = departures[np.unique(pickers[departures], return_index=True)[1]]  # by sample

        for pick in last[ends[last]]:
            origin, number = divmod(self._samples[pickers[pick]], self._decoder.samples)
            written = texts[branches[pick], len(self._prompts[origin]) : places[pick]].tolist()
            yield (self._prompts[origin], int(number)), (*written, *([] if stops[pick] else [int(tokens[pick])]))
        going, waiting = last[~ends[last]], self._branches[moving:]
        self._regroup(
            np.r_[self._samples[pickers[going]], self._samples[moving:]],
            np.r_[branches[going], waiting],
            np.r_[places[going], lengths[waiting] - 1],
            np.r_[tokens[going], texts[waiting, lengths[waiting] - 1]],
        )

    def _draft(self, size: int, unread: int) -> Indices:
        """Writes guesses after the texts, and returns how many."""
        room, cheap = ((tokens - unread) // max(1, size) for tokens in (self._pass_tokens, self._budget.cheap_tokens))
        room = min(room, self._budget.cheap_picks // len(self._samples), LONGEST_MATCH)
        if room < 1:
            return np.zeros(size, dtype=np.int64)
        texts, lengths, origins = self._texts[:size], self._lengths[:size, None], self._origins[:size]
        back = lengths - 1 - np.arange(LONGEST_MATCH)
        tails = np.where(back >= 0, np.take_along_axis(texts, back.clip(0), 1), NOTHING)
        guesses = guess(np.c_[self._hints[origins], np.full(size, NOTHING), texts], tails, room)
        is_usable = ~np.isin(guesses, [NOTHING, *self._models[0].chat.stop_tokens])
        is_usable &= lengths + np.arange(room) < self._limits[origins, None] - 1
        # Beyond what is cheap, guesses grow with the output. At its start, a hint matches the prompt and says little.
        written = lengths - self._prompt_lengths[origins, None]
        is_usable &= np.arange(room) < np.maximum(cheap, written // 2)
        rows, offsets = spread(counts := is_usable.cumprod(1).sum(1))
        texts[rows, lengths[rows, 0] + offsets] = guesses[rows, offsets]
        return counts

    def _regroup(self, samples: Indices, parents: Indices, places: Indices, tokens: Indices) -> None:
        """Each sample follows its parent branch up to a place, and has its own token there."""
        order = np.lexsort((tokens, places, parents))
        is_first = np.diff(np.c_[parents, places, tokens][order], axis=0, prepend=-1).any(1)
        self._samples, self._branches = samples[order], is_first.cumsum() - 1
        parents, places, tokens = (values[order[is_first]] for values in (parents, places, tokens))
        self._origins, self._lengths = self._origins[parents], places + 1
        self._known = np.minimum(self._known[parents], places)
        depths = np.arange(width := self._limits[self._origins].max(initial=1))
        self._paths = np.where(depths < self._known[:, None], self._paths[parents, :width], 0)
        self._texts = np.where(depths < places[:, None], self._texts[parents, :width], NOTHING)
        self._texts[np.arange(len(places)), places] = tokens

    def _read(self, starts: Indices, reach: Indices) -> list[Tensor]:
        """Each model's states at the branches' last tokens and drafts."""
        size, (rows, offsets) = len(starts), spread(reach - starts)  # by node
        self._paths[size:] = self._known[size:] = 0
        paths = self._paths = self._pool.make_room(len(rows), self._paths)
        depths = starts[rows] + offsets
        paths[rows, depths] = self._pool.used + np.arange(len(rows))
        for row in np.flatnonzero(self._known[:size] < starts):
            paths[row, : starts[row]] = paths[row - 1, : starts[row]]
        tree = Tree(self._texts[rows, depths], depths, paths[:size], reach, shared=starts)
        picking = self._models[0].tensor(np.flatnonzero(depths >= self._lengths[rows] - 1))
        states = [model.hidden_states(tree, self._pool).index_select(0, picking) for model in self._models]
        self._pool.used += len(rows)
        self._known[:size] = reach
        return states

    def _pick(self, states: Sequence[Tensor], nodes: Indices, numbers: NDArray[np.float64]) -> Indices:
        first, order, picked = self._models[0], np.argsort(nodes, kind="stable"), []
        for start in range(0, len(states[0]), size := self._budget.head_rows()):
            logits = [model.logits(own[start : start + size]) for model, own in zip(self._models, states, strict=True)]
            if not all(found.amax().isfinite() for found in logits):
                raise SduError("The model's output is not finite. If it was just trained, lower the learning rate.")
            some = order[slice(*np.searchsorted(nodes[order], [start, start + size]))]
            picked.append(self._decoder.pick(logits, first.tensor(nodes[some] - start), first.tensor(numbers[some])))
        return torch.cat(picked).cpu().numpy()[np.argsort(order)]


def _table(rows: Sequence[Tokens], width: int = 0) -> Indices:
    table = np.full((len(rows), max([width, *map(len, rows)])), NOTHING)
    for padded, row in zip(table, rows, strict=True):
        padded[: len(row)] = row
    return table
