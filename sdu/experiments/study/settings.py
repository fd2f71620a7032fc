"""A study's file: a profile's settings, and the arms to compare under them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from sdu.engine.settings import Precision, with_changes
from sdu.errors import SduError
from sdu.experiments.lab import Recipe
from sdu.experiments.profile import Profile, read_profile, read_toml
from sdu.methods.additions import Addition
from sdu.methods.unlearning import METHODS, find_method
from sdu.metrics.held_out import HeldOutSettings
from sdu.overrides import changed, merge, validate, with_overrides
from sdu.runs.results import REFERENCES
from sdu.schema import Settings, flatten

_SHIPPED = Path(__file__).parent
_ARM_NAME = re.compile(r"[a-z][a-z0-9_-]{0,39}")  # it names folders, on file systems that may ignore case
_ADDITIONS: dict[Addition, str] = {
    "paraphrases": "with paraphrased questions",
    "repeats": "with each target repeated in place of its paraphrases",
    "answers": "with paraphrased answers",
    "steps": "for as many steps as paraphrases would take",
}


class Arm(Settings):
    method: str | None = None  # None: the arm's own name if that is a method, and else NPO
    add: Addition | None = None
    precision: Precision | None = None  # of its unlearning. Every arm is attacked in the study's.
    # Changes to the study's tables of these names.
    unlearn: dict[str, Any] = {}
    paraphrase: dict[str, Any] = {}
    diversify: dict[str, Any] = {}


class Margins(Settings):
    """The paper's own thresholds for relearning and utility."""

    leak: PositiveFloat = 0.1
    utility: PositiveFloat = 0.03


class Study(Profile):
    folder_kind: ClassVar[str] = "study"

    seeds: tuple[NonNegativeInt, ...] = Field(min_length=1, max_length=1000)
    arms: dict[str, Arm] = Field(min_length=1, max_length=100)
    baseline: str | None = None  # None: the first arm
    held_out: HeldOutSettings = HeldOutSettings()
    margins: Margins = Margins()
    confidence: float = Field(0.95, ge=0.5, lt=1)

    @model_validator(mode="after")
    def _usable_arms(self) -> Self:
        for name, arm in self.arms.items():
            if not _ARM_NAME.fullmatch(name) or name in (*REFERENCES, "paraphrases"):
                raise ValueError(
                    f"an arm cannot be called {name[:50]!r}. Use up to 40 small letters, digits, - and _, starting "
                    "with a letter, and not original, retain_only or paraphrases"
                )
            if arm == Arm() and not _method_called(name):
                raise ValueError(f'arm {name} does not say what it does. Give it a method, such as method = "npo"')
            if (arm.paraphrase or arm.diversify) and not arm.add:
                raise ValueError(f'arm {name} changes paraphrases but has no use for them. Give it add = "paraphrases"')
            try:
                self.recipe(name)
            except SduError as error:
                raise ValueError(f"in arm {name}: {str(error).rstrip('.')}") from error
        if self.baseline not in (None, *self.arms):
            raise ValueError(f"the baseline, {self.baseline}, is none of the arms {', '.join(self.arms)}")
        return self

    @property
    def runs(self) -> int:
        return len(self.arms) * len(self.seeds)

    @property
    def baseline_arm(self) -> str:
        return self.baseline or next(iter(self.arms))

    def recipe(self, name: str) -> Recipe:
        """NPO and its variants start from the study's [unlearn]. Other methods' constants mean other things."""
        arm = self.arms[name]
        method = find_method(arm.method) if arm.method else _method_called(name) or "npo"
        if METHODS[method].finish and {self.precision, arm.precision or "float32"} != {"float32"}:
            raise SduError(f'bfloat16 would leave little of a {method} but rounding. Set precision = "float32"')
        defaults, changes = METHODS[method].defaults, arm.unlearn
        if method.startswith("npo"):
            defaults = changed(defaults, self.unlearn.model_dump())
            changes = {"whole_epochs": defaults.whole_epochs} | changes
        settings = with_changes(defaults, changes)
        paraphrasing = changed(self.paraphrase, arm.paraphrase), changed(self.diversify, arm.diversify)
        return Recipe(method, settings, arm.precision or self.precision, arm.add, *paraphrasing)

    def described(self, name: str) -> str:
        arm = self.arms[name]
        own = [
            f"{key}={value}" for key, value in flatten(arm.model_dump(exclude={"method", "add"})) if value is not None
        ]
        return ", ".join([f"{self.recipe(name).method} {_ADDITIONS[arm.add] if arm.add else ''}".strip(), *own])

    def changes(self) -> list[str]:
        """Apart from its arms and seeds, which the results list."""
        return self._changes_from(load_study(self.name), "arms.", "seeds=", "baseline")


def is_study(name_or_file: str) -> bool:
    return bool(read_profile(name_or_file)[1].keys() & Study.model_fields.keys() - Profile.model_fields.keys())


def load_study(name_or_file: str, overrides: Sequence[str] = (), only: Sequence[str] = ()) -> Study:
    """A file varies a shipped study as one varies a profile, but its arms, if it has any, are all the arms.

    `only` keeps some of the arms, and the baseline.
    """
    profile, own = read_profile(name_or_file)
    shipped = merge(profile, merge(read_toml(_SHIPPED / "arms.toml"), read_toml(_SHIPPED / f"{profile['name']}.toml")))
    table = merge(shipped, own)
    if isinstance(arms := own.get("arms"), dict):
        table["arms"] = {name: arm if _is_defined(arm) else table["arms"][name] for name, arm in arms.items()}
    had, table = table["arms"], with_overrides(table, overrides)
    names = list(table["arms"]) if isinstance(table["arms"], dict) and isinstance(had, dict) else []
    for name in names:
        if name not in had and not _is_defined(table["arms"][name]) and not _method_called(name):
            raise SduError(f"The study has no arm {name}. Choose from {', '.join(had)}, or set the new arm's method.")

    usual = validate(Study, shipped, []).model_dump()
    known = usual | {"arms": dict.fromkeys(names, Arm().model_dump() | {"unlearn": usual["unlearn"]})}
    study = validate(Study, table, [key for key, _ in flatten(known)])
    if unknown := set(only) - study.arms.keys():
        raise SduError(f"The study has no arm {min(unknown)}. Choose from {', '.join(study.arms)}.")
    baseline = study.baseline_arm
    arms = {name: arm for name, arm in study.arms.items() if not only or name in (baseline, *only)}
    return study.model_copy(update={"arms": arms, "baseline": baseline})


def _is_defined(arm: object) -> bool:
    """One that is not, and has a shipped arm's name, varies that arm."""
    return not isinstance(arm, dict) or bool(arm.keys() & {"method", "add"})


def _method_called(name: str) -> str | None:
    with suppress(SduError):
        return find_method(name)
    return None
