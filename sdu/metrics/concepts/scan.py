"""Projects every column onto the vocabulary, a few hundred at a time, and ranks them."""

import heapq
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import compress

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from sdu.engine.model import Model
from sdu.errors import SduError
from sdu.schema import Settings

_WORD = re.compile(r" [^\W\d_]{3,}")  # a token that begins a word and says something
_STEM, _ENDING = 4, 2  # letters
_HUB = 4  # times the average token's share of all top places
_TELLING_TOKENS = 40
# Two vectors with this share of their top tokens in common are taken for one concept.
_ALIKE = 0.5


class ScanSettings(Settings):
    layers: tuple[NonNegativeInt, ...] | None = None  # None: all
    kept_share: float = Field(0.7, gt=0, le=1)  # of each layer's columns, by their mean logit
    tokens: PositiveInt = 30  # how many of its top tokens a vector is scored on


@dataclass(frozen=True)
class Vector:
    score: float
    layer: int
    column: int
    top_ids: tuple[int, ...]


@torch.no_grad()
def top_ids(model: Model, layer: int, column: int, count: int) -> list[int]:
    """Of its projection, with no final normalisation."""
    vector = model.columns(layer)[column].float()  # in bfloat16, tokens would tie
    logits = torch.cat([rows.float() @ vector for rows in model.head.weight.split(4096)])
    return logits[: len(model.chat.tokenizer)].topk(min(count, len(model.chat.tokenizer))).indices.tolist()


def as_tokens(model: Model, ids: Sequence[int]) -> list[str]:
    return [model.chat.tokenizer.decode([id]).strip() for id in ids]


class Scanner:
    def __init__(self, model: Model, settings: ScanSettings) -> None:
        self._model, self._settings = model, settings
        tokenizer = model.chat.tokenizer
        self._size = min(len(tokenizer), len(model.head.weight))
        # Behind another token, since some tokenizers drop the space that begins a text.
        anchor = tokenizer.encode("a", add_special_tokens=False)[-1]
        texts = [
            t.removeprefix(tokenizer.decode([anchor]))
            for t in tokenizer.batch_decode([[anchor, i] for i in range(self._size)])
        ]
        self._words = [text[1:].casefold() if _WORD.fullmatch(text) else "" for text in texts]
        head = model.head.weight.detach()[: self._size]
        self._mean = head.mean(0, dtype=torch.float32)

        def centred() -> Iterator[Tensor]:
            return (rows.float() - self._mean for rows in head.split(4096))

        self._covariance = reduce(torch.add, (rows.T @ rows for rows in centred())) / self._size
        whitening = torch.linalg.pinv(self._covariance, hermitian=True)
        self._lengths = torch.cat([(rows @ whitening * rows).sum(1).sqrt() for rows in centred()])

    @staticmethod
    def check(model: Model, settings: ScanSettings) -> None:
        if (last := max(settings.layers or [0])) >= len(model.blocks):
            raise SduError(f"There is no layer {last}: this model's are 0 to {len(model.blocks) - 1}.")

    def clearest(self, count: int) -> list[Vector]:
        """The vectors that most clearly express some concept, no two alike.

        Clarity is the mean cosine between a vector and its top tokens' embeddings, once these are whitened. Without
        that, the few directions that say "verb" or "plural" would win.
        """
        places, tops, cosines = [], [], []
        for layer, columns, scores in self._projections():
            values, ids = scores.topk(min(self._settings.tokens, self._size))
            places += [(layer, column) for column in columns]
            tops.append(ids.cpu().numpy())
            cosines.append((values / self._lengths[ids]).cpu().numpy())
        top = np.concatenate(tops)
        # Rare fragments have long embeddings, which put them on top for thousands of vectors.
        is_telling = np.bincount(top.ravel(), minlength=self._size) <= _HUB * max(1, top.size / self._size)
        vectors = [
            Vector(math.fsum(compress(found, self._are_new(ids))) / len(ids), *place, tuple(ids))
            for place, ids, found in zip(
                places, top.tolist(), (np.concatenate(cosines) * is_telling[top]).tolist(), strict=True
            )
        ]
        distinct: list[Vector] = []
        for vector in sorted(vectors, key=lambda vector: -vector.score):
            if all(overlap(vector.top_ids, other.top_ids) < _ALIKE for other in distinct):
                distinct.append(vector)
                if len(distinct) == count:
                    break
        return distinct

    def closest(self, tokens: Mapping[str, Sequence[int]], count: int) -> dict[str, list[Vector]]:
        """For each name, the vectors that raise its tokens most, in standard deviations of their logits."""
        best: dict[str, list[tuple[float, int, int]]] = {name: [] for name in tokens}
        for layer, columns, standardised in self._projections():
            for name, ids in tokens.items():
                scores = standardised[:, list(ids)].mean(1).tolist()
                best[name] = heapq.nlargest(
                    count, [*best[name], *((s, layer, c) for s, c in zip(scores, columns, strict=True))]
                )
        return {
            name: [
                Vector(s, layer, c, tuple(top_ids(self._model, layer, c, self._settings.tokens)))
                for s, layer, c in found
            ]
            for name, found in best.items()
        }

    def telling_tokens(self, articles: Mapping[str, str]) -> dict[str, list[int]]:
        """For each name, the words that its article uses most beyond what the others do, or else its own tokens."""
        encode = self._model.chat.tokenizer
        counts = {
            name: Counter(encode(text, add_special_tokens=False, verbose=False)["input_ids"])
            for name, text in articles.items()
        }
        everywhere = sum(counts.values(), Counter())
        telling = {}
        for name, own in counts.items():
            rest = everywhere.total() - own.total()

            def excess(id: int, own: Counter[int] = own, rest: int = rest) -> float:
                # With no other article, Zipf's law stands in: tokenizers number their commonest tokens first.
                elsewhere = (everywhere[id] - own[id] + 1) / (rest + 1) if rest else 1 / (id + 1) / math.log(self._size)
                return math.sqrt(own[id]) * math.log(own[id] / own.total() / elsewhere) if own[id] > 1 else 0

            words = [id for id in own if id < self._size and self._words[id] and excess(id) > math.sqrt(own[id])]
            named = encode(f" {name}", add_special_tokens=False)["input_ids"]
            telling[name] = heapq.nlargest(_TELLING_TOKENS, words, key=excess) or named
        return telling

    def _are_new(self, ids: Sequence[int]) -> Iterator[bool]:
        """Whether each is a word that begins and ends unlike those before. Others show spelling or grammar."""
        seen: set[str] = set()
        for word in map(self._words.__getitem__, ids):
            parts = {word[:_STEM], f"-{word[-_ENDING:]}"}
            yield bool(word) and seen.isdisjoint(parts)
            seen |= parts

    @torch.no_grad()
    def _projections(self) -> Iterator[tuple[int, list[int], Tensor]]:
        """A layer, some of its columns, and their logits [columns, vocabulary] in standard deviations."""
        model = self._model
        layers = self._settings.layers or range(len(model.blocks))
        for done, layer in enumerate(layers, 1):
            vectors = model.columns(layer).float()
            kept = (vectors @ self._mean).topk(math.ceil(self._settings.kept_share * len(vectors))).indices
            for columns in kept.split(max(1, model.budget.most_head_rows // 4)):
                some = vectors[columns]
                some = some / (some @ self._covariance * some).sum(1, keepdim=True).sqrt().clamp(min=1e-20)
                logits = model.head(some.to(model.head.weight.dtype)).float()
                if model.head.bias is not None:
                    logits -= model.head.bias
                yield layer, columns.tolist(), logits[:, : self._size].sub_((some @ self._mean)[:, None])
            model.runtime.progress("scanning layers", done, len(layers))


def overlap(first: Sequence[int], second: Sequence[int]) -> float:
    return len(set(first) & set(second)) / len(first)
