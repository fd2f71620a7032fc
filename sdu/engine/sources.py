"""Finds a model's files, in a folder or on the Hub, and says exactly which they are."""

import json
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

from sdu.errors import SduError, first_line, is_full_disk
from sdu.hashing import hash_files

# No pickles and no code.
_PATTERNS = ["*.safetensors", "*.json", "*.jinja", "merges.txt", "tokenizer.model"]


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    version: str  # the Hub's commit, or a hash of the folder's content


def find_model(name: str) -> ModelFiles:
    """`name` is a folder, or a Hub model as "id" or "id@revision"."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        _check_complete(folder)
        files = {file for pattern in _PATTERNS for file in folder.glob(pattern)}
        return ModelFiles(folder, f"sha256:{hash_files(files)}")
    if name.startswith(("/", ".", "~")):
        raise SduError(f"There is no model folder at {name}.")

    repository, _, revision = name.partition("@")
    try:
        download = snapshot_download(
            repository, revision=revision or None, allow_patterns=_PATTERNS, ignore_patterns="*/*"
        )
    except Exception as error:  # the Hub's client and its HTTP library have no common class of error
        if is_full_disk(error):
            raise
        raise SduError(
            f"Cannot get {name} from the Hugging Face Hub ({first_line(error)}). Check the name and the "
            "network, or give a local copy with --set models.NAME=FOLDER."
        ) from error
    folder = Path(str(download))
    _check_complete(folder)
    return ModelFiles(folder, folder.name)


def _check_complete(folder: Path) -> None:
    """A model that is needed late in a run must not be found broken only then."""
    if not (folder / "config.json").is_file():
        raise SduError(f"{folder} has no config.json, so it is not a transformers model.")
    index = folder / "model.safetensors.index.json"
    try:
        shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ["model.safetensors"]
        for shard in set(shards):
            with safe_open(folder / shard, "numpy"):
                pass
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise SduError(
            f"The weights in {folder} are missing or cut off ({first_line(error)}). Fetch them again. "
            "They must be safetensors: sdu never opens a pickle."
        ) from error
