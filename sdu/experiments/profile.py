"""A profile: every setting of the paper's pipeline, read from TOML."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import Field, PositiveInt, model_validator

from sdu.data.generated import GeneratedCorpus
from sdu.data.tofu import TofuSlice
from sdu.engine.settings import Device, Precision, TinyLlama, Training
from sdu.errors import SduError
from sdu.methods.diversify import DiversifySettings
from sdu.methods.paraphrase import ParaphraseSettings
from sdu.methods.unlearning import NpoSettings
from sdu.metrics.leak import LeakSettings
from sdu.metrics.relearn import RelearnSettings
from sdu.metrics.utility import UtilitySettings
from sdu.overrides import Table, differences, merge, validate, with_overrides
from sdu.runs.results import ARMS
from sdu.schema import Settings, flatten

_SHIPPED = Path(__file__).parent / "profiles"
# These decide where and in what pieces the work is done. It is the same experiment.
_INCIDENTAL = ("micro_batch_tokens", "paraphrase.engine")


class Models(Settings):
    """Each is a folder, or a Hub model as "id" or "id@revision"."""

    base: Annotated[str, Field(min_length=1)] | TinyLlama  # what the two reference models are fine-tuned from
    original: str | None = None  # absent or empty: fine-tuned
    retain_only: str | None = None
    paraphraser: str | None = None  # absent or empty: the original model


class Profile(Settings):
    folder_kind: ClassVar[str] = ""

    name: str  # the shipped profile that this is, or varies
    device: Device
    precision: Precision
    micro_batch_tokens: PositiveInt
    hide_turn_ends: bool
    from_scratch: bool = False  # fine-tune the reference models even where `models` names them
    seed: int  # of the reference models and the paraphrases
    seeds: tuple[int, ...] = Field(min_length=1)  # of the two arms
    data: TofuSlice | GeneratedCorpus = Field(discriminator="kind")
    models: Models
    finetune: Training
    paraphrase: ParaphraseSettings
    diversify: DiversifySettings
    unlearn: NpoSettings
    leak: LeakSettings
    relearn: RelearnSettings
    utility: UtilitySettings

    @model_validator(mode="after")
    def _distinct_seeds(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds must all differ")
        return self

    @property
    def runs(self) -> int:
        """Of unlearning."""
        return len(ARMS) * len(self.seeds)

    def default_folder(self, name_or_file: str) -> Path:
        return Path("runs", f"{self.folder_kind and self.folder_kind + '-'}{Path(name_or_file).stem}")

    def model_names(self) -> dict[str, str]:
        """By role, only the models that a run loads from a folder or the Hub."""
        models = self.models
        references = {} if self.from_scratch else {"original": models.original, "retain_only": models.retain_only}
        base = None if references and all(references.values()) else models.base
        roles = {"base": base, **references, "paraphraser": models.paraphraser}
        return {role: name for role, name in roles.items() if isinstance(name, str) and name}

    def changes(self) -> list[str]:
        """How this differs from the shipped profile of its name, each as KEY=VALUE."""
        return self._changes_from(load_profile(self.name))

    def _changes_from(self, shipped: "Profile", *ignored: str) -> list[str]:
        return [change for change in differences(self, shipped) if not change.startswith((*_INCIDENTAL, *ignored))]


def shipped_profiles() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def load_profile(name_or_file: str, overrides: Sequence[str] = ()) -> Profile:
    """A file holds the `name` of a shipped profile and the settings in which it differs."""
    table = merge(*read_profile(name_or_file))
    return validate(Profile, with_overrides(table, overrides), [key for key, _ in flatten(table)])


def read_profile(name_or_file: str) -> tuple[Table, Table]:
    """The shipped profile, and a file's changes to it."""
    choices = ", ".join(shipped_profiles())
    if name_or_file in shipped_profiles():
        own: Table = {"name": name_or_file}
    elif Path(name_or_file).is_file():
        own = read_toml(Path(name_or_file))
    else:
        raise SduError(f"There is no profile {name_or_file}. Choose one of {choices}, or a TOML file.")
    if own.get("name") not in shipped_profiles():
        raise SduError(f'{name_or_file} must say which profile it varies, as name = "small". Choose from {choices}.')

    return read_toml(_SHIPPED / f"{own['name']}.toml"), own


def read_toml(path: Path) -> Table:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise SduError(f"{path} is not valid TOML in UTF-8: {error}.") from error
