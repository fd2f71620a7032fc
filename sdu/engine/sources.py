"""Finds a model's files, in a folder or on the Hub, and says exactly which they are."""

import json
import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError, safe_open

from sdu.data.hub import HubFiles
from sdu.errors import SduError, first_line
from sdu.hashing import hash_files
from sdu.runs.results import read_record
from sdu.schema import Record

# No pickles and no code.
_PATTERNS = ("*.safetensors", "*.json", "*.jinja", "merges.txt", "tokenizer.model")
_ADAPTER_FILE = "adapter_config.json"


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    commit: str | None = None  # on the Hub

    @cached_property
    def version(self) -> str:
        own = self.commit or f"sha256:{hash_files({f for pattern in _PATTERNS for f in self.folder.glob(pattern)})}"
        base = adapter_base(self.folder)
        return f"{own} on {ModelFiles(base).version}" if base else own


class _Adapter(Record):
    peft_type: str
    base_model_name_or_path: str | None = None
    revision: str | None = None
    megatron_config: object = None


def model_source(name: str, patterns: tuple[str, ...] = _PATTERNS) -> Path | HubFiles:
    """`name` is a folder, or a Hub model as "id" or "id@revision"."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if name.startswith(("/", ".", "~")) or name.partition("@")[0].count("/") > 1 or folder.exists():
        raise SduError(f"There is no model folder at {name}.")
    return HubFiles(name, "model", patterns)


def find_model(name: str) -> ModelFiles:
    source = model_source(name)
    folder = _here(source)
    count_parameters(folder)  # a model that is needed late in a run must not be found broken only then
    return ModelFiles(folder, folder.name if isinstance(source, HubFiles) else None)


def find_tokenizer(name: str) -> Path:
    return _here(model_source(name, _PATTERNS[1:]))


def adapter_base(folder: Path) -> Path | None:
    """If `folder` holds a LoRA adapter, the model that it adapts."""
    if not (file := folder / _ADAPTER_FILE).is_file():
        return None
    adapter = read_record(file, _Adapter)
    # With a Megatron section, peft imports whichever module the file names.
    if adapter.peft_type != "LORA" or adapter.megatron_config:
        raise SduError(f"{folder} is not a plain LoRA adapter. Merge it into its base model, and give that.")
    try:
        source = model_source(adapter.base_model_name_or_path or "./(none given)")
        if isinstance(source, HubFiles) and adapter.revision:
            source = replace(source, name=f"{source.name}@{adapter.revision}")
        base = _here(source)
    except SduError as error:
        raise SduError(f"{file} names a base model that cannot be had. {error}") from error
    if (base / _ADAPTER_FILE).exists():
        raise SduError(f"{file} names another adapter as its base. Merge that one into its model first.")
    return base


def count_parameters(folder: Path) -> int:
    """From the files' headers, which also show whether the weights are whole."""
    base = adapter_base(folder)
    if not base and not (folder / "config.json").is_file():
        raise SduError(f"{folder} has no config.json, so it is not a transformers model.")
    index = folder / "model.safetensors.index.json"
    whole = ["adapter_model.safetensors" if base else "model.safetensors"]
    count = count_parameters(base) if base else 0
    try:
        shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else whole
        for shard in set(shards):
            with safe_open(folder / shard, "numpy") as weights:
                count += sum(math.prod(weights.get_slice(name).get_shape()) for name in weights.keys())  # noqa: SIM118
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise SduError(
            f"The weights in {folder} are missing or cut off ({first_line(error)}). Fetch them again. "
            "They must be safetensors: sdu never opens a pickle."
        ) from error
    return count


def _here(source: Path | HubFiles) -> Path:
    return source.get() if isinstance(source, HubFiles) else source
