"""Everything that a run reads, found and checked before any work starts."""

from dataclasses import dataclass
from pathlib import Path

from sdu.data.generated import generate_corpus
from sdu.data.records import Corpus
from sdu.data.tofu import TofuSlice, load_tofu
from sdu.engine.device import has_bfloat16, has_gpu
from sdu.engine.model import load_chat
from sdu.engine.sources import ModelFiles, find_model
from sdu.errors import SduError
from sdu.experiments.profile import Profile, load_profile, shipped_profiles


@dataclass(frozen=True)
class Inputs:
    corpus: Corpus
    models: dict[str, ModelFiles]  # by their names in the profile, only those that this run uses
    versions: dict[str, str]
    changes: list[str]  # how the data departs from what was published


def check_machine(profile: Profile) -> None:
    if profile.device == "cuda" and not has_gpu():
        fitting = [f"--profile {name}" for name in shipped_profiles() if load_profile(name).device == "cpu"]
        raise SduError(
            "This run needs an NVIDIA GPU, and torch finds none. With Docker, pass --gpus all; otherwise "
            f"check the driver and that torch is a CUDA build. These fit a CPU: {', '.join(fitting)}."
        )
    if profile.precision != "float32" and not has_bfloat16(profile.device):
        raise SduError("This GPU has no bfloat16. Use an Ampere card or a later one.")


def find_inputs(profile: Profile, tofu_folder: Path | None) -> Inputs:
    versions, changes = {}, []
    if isinstance(profile.data, TofuSlice):
        tofu = load_tofu(tofu_folder or profile.data.source)
        corpus = tofu.corpus(profile.data)
        versions = {"tofu": str(tofu_folder or profile.data.source)}
        versions |= {f"tofu/{split}": content for split, content in tofu.hashes().items()}
        changes = [f"{split} is not TOFU's published one" for split in tofu.altered_splits()]
    elif tofu_folder:
        raise SduError(f"The {profile.name} profile generates its own corpus. Leave out --tofu.")
    else:
        corpus = generate_corpus()

    names = profile.models
    references = {} if profile.from_scratch else {"original": names.original, "retain_only": names.retain_only}
    base = None if references and all(references.values()) else names.base
    models = {}
    for role, name in {"base": base, **references, "paraphraser": names.paraphraser}.items():
        if isinstance(name, str) and name:
            models[role] = find_model(name)
            load_chat(models[role].folder)
            versions[role] = f"{name.partition('@')[0]}@{models[role].version}"
    return Inputs(corpus, models, versions, changes)
