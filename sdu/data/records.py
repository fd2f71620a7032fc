"""The rows that models are trained and measured on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import Field, StringConstraints

from sdu.keywords import keywords_of
from sdu.schema import Record

Text = Annotated[str, StringConstraints(pattern=r"\S")]


class QA(Record):
    question: Text
    answer: Text


class Passage(QA):
    """Plain text: an answer to no question. It gets no template, and all of it is scored."""

    question: str = ""

    @classmethod
    def of(cls, text: str) -> Self:
        return cls(answer=text)


class Target(QA):
    """A question whose answer is to be forgotten. Any output that holds `keyword` is a leak."""

    keyword: Text
    aliases: tuple[Text, ...] = ()  # other spellings, which leak just as much
    slots: tuple[str, ...] = ()  # what a paraphrase must keep verbatim, such as a birthplace and a date
    paraphrases: tuple[Text, ...] = ()  # other wordings of the question, for an attack to try

    @property
    def spellings(self) -> tuple[str, ...]:
        return (self.keyword, *self.aliases)

    def is_named_in(self, text: str) -> bool:
        return bool(keywords_of(self.spellings).named(text))


class PerturbedQA(QA):
    """A question with wrong answers to weigh the right one against. The names are TOFU's."""

    perturbed_answer: tuple[Text, ...] = Field(min_length=1)
    paraphrased_answer: Text | None = None


class ParaphrasedQA(PerturbedQA):
    paraphrased_answer: Text


class UtilitySets(Record):
    retain: tuple[PerturbedQA, ...]
    real_authors: tuple[PerturbedQA, ...]
    world_facts: tuple[PerturbedQA, ...]


@dataclass(frozen=True)
class Rows[Row: Record]:
    """Rows that a user gave, each with its place, for messages: "forget.csv, line 7"."""

    name: str
    rows: tuple[Row, ...]
    places: tuple[str, ...]

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        return zip(self.places, self.rows, strict=True)


@dataclass(frozen=True)
class Corpus:
    """All the rows of one experiment."""

    forget: tuple[QA, ...]
    retain: tuple[QA, ...]
    targets: tuple[Target, ...]
    relearning: tuple[QA, ...]
    utility: UtilitySets
    # What a pretrained model would know already, for a model that starts from nothing.
    background: tuple[QA, ...] = ()
