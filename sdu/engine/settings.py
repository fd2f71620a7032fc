"""What callers tell the engine. Nothing here imports torch, so settings are checked at once."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from sdu.overrides import changed
from sdu.schema import Settings

Device = Literal["cpu", "cuda"]
# "bfloat16" keeps float32 master weights. "pure-bfloat16" rounds after every step, as the paper did.
Precision = Literal["float32", "bfloat16", "pure-bfloat16"]
Progress = Callable[[str, int, int], None]  # activity, done, total

# For each parameter. Its gradient takes as much as the weight.
WEIGHT_BYTES: dict[Precision, int] = {"float32": 4, "bfloat16": 2, "pure-bfloat16": 2}
OPTIMIZER_BYTES: dict[Precision, int] = {"float32": 8, "bfloat16": 12, "pure-bfloat16": 8}

# Below this, decoding is greedy: dividing logits by less could overflow.
MIN_TEMPERATURE = 1e-6


def _silent(activity: str, done: int, total: int) -> None:
    pass


@dataclass(frozen=True)
class Runtime:
    device: Device = "cpu"
    precision: Precision = "float32"
    micro_batch_tokens: int | None = None  # None: as many as the free memory allows
    progress: Progress = _silent
    gradient_checkpointing: bool = False


class Sampling(Settings):
    """The whole distribution that is sampled: nothing is added to it from a model's own files."""

    temperature: NonNegativeFloat = 0.0  # zero decodes greedily
    top_p: float = Field(1.0, gt=0, le=1)
    samples: PositiveInt = Field(1, le=10_000)
    max_new_tokens: PositiveInt = 200


class Training(Settings):
    learning_rate: NonNegativeFloat
    batch_size: PositiveInt
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    warmup_epochs: NonNegativeInt | None = None
    warmup_steps: NonNegativeInt | None = None
    weight_decay: NonNegativeFloat = 0.01
    schedule: Literal["linear", "constant"] = "linear"  # after the warm-up
    # An epoch is the batches that cover every row. Otherwise it is those that fit, as in the paper, and may skip some.
    whole_epochs: bool = False
    lora_rank: PositiveInt | None = None  # None: the weights themselves train

    @model_validator(mode="after")
    def _one_unit_each(self) -> Self:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("give either epochs or steps")
        if self.warmup_epochs is not None and self.warmup_steps is not None:
            raise ValueError("give either warmup_epochs or warmup_steps")
        return self

    def in_steps(self, rows: int) -> Self:
        """The schedule that so many rows get, in a form that no longer depends on their number."""
        per_epoch = max(1, Fraction(rows, self.batch_size) if self.whole_epochs else rows // self.batch_size)
        steps = self.steps or math.ceil((self.epochs or 0) * per_epoch)
        warmup = self.warmup_steps or math.ceil((self.warmup_epochs or 0) * per_epoch)
        return self.model_copy(update={"steps": steps, "warmup_steps": warmup, "epochs": None, "warmup_epochs": None})

    def learning_rates(self, rows: int) -> list[float]:
        """The rate of each step: a linear rise from zero, then by default a linear fall towards it."""
        counted = self.in_steps(rows)
        steps = counted.steps or 0
        warmup = (counted.warmup_steps or 0) if steps > 1 else 0  # or the only step would have no rate

        def share(step: int) -> float:
            if step < warmup:
                return step / warmup
            return (steps - step) / (steps - warmup) if self.schedule == "linear" else 1

        return [self.learning_rate * share(step) for step in range(steps)]


class TinyLlama(Settings):
    """The shape of a model that starts from random weights."""

    hidden_size: PositiveInt = Field(multiple_of=32)
    layers: PositiveInt
    vocabulary: int = Field(ge=300)

    @property
    def parameters(self) -> int:
        """Roughly."""
        return self.hidden_size * (2 * self.vocabulary + 9 * self.layers * self.hidden_size)


# An adapter needs about this much more than the weights do. At their rate it would hardly move, and an attack
# through it would report false safety.
_LORA_RATE_FACTOR = 10


def with_changes[Kind: Training](defaults: Kind, changes: Mapping[str, Any]) -> Kind:
    """Settings that follow from the changes are changed too, unless they were given."""
    given: dict[str, Any] = {"whole_epochs": True} | {
        name: value for name, value in changes.items() if value is not None
    }
    # A warm-up of one epoch, whose first rate is 0, would swallow a short run whole.
    if defaults.warmup_epochs and not given.keys() & {"warmup_epochs", "warmup_steps"}:
        if isinstance(steps := given.get("steps"), int):
            given["warmup_steps"] = max(0, steps) // 10
        elif given.get("epochs") == 1:
            given["warmup_epochs"] = 0
    if given.get("lora_rank") and "learning_rate" not in given:
        given["learning_rate"] = defaults.learning_rate * _LORA_RATE_FACTOR
    return changed(defaults, given)
