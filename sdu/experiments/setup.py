"""How a user's model is run and a user's files are read: what every command on them has in common."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig

from sdu.data.checks import check_targets
from sdu.data.read import Source, read_rows, read_rows_or_text
from sdu.data.records import QA, Rows, Target
from sdu.engine.chat import Chat, PromptFormat
from sdu.engine.device import release_freed_memory
from sdu.engine.load import load_chat, load_model, load_tokenizer, weight_dtype
from sdu.engine.model import Model, hash_weights
from sdu.engine.settings import WEIGHT_BYTES, Device, Precision, Runtime
from sdu.engine.sources import ModelFiles, adapter_base, find_model, find_tokenizer
from sdu.errors import SduError, first_line
from sdu.runs.stages import Observer, Silent
from sdu.schema import Record

# A folder or a Hub model, or a transformers or peft model in memory with its tokenizer.
ModelSource = str | Path | tuple[Any, Any]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """None leaves a choice to the model and the machine."""

    device: Device | None = None
    precision: Precision | None = None
    micro_batch_tokens: int | None = None
    gradient_checkpointing: bool = False
    system: str | None = None  # "": no system prompt
    chat_template: str | None = None  # Jinja, or "" for plain questions and answers
    tokenizer: str | Path | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # from our name of a field to the user's
    tofu: str | Path | None = None  # a folder of TOFU's files, in place of the Hub
    observer: Observer = field(default_factory=Silent)

    def __post_init__(self) -> None:
        if self.device not in (None, "cpu", "cuda") or self.precision not in (None, *WEIGHT_BYTES):
            raise SduError(f"The device must be cpu or cuda, and the precision one of {', '.join(WEIGHT_BYTES)}.")
        if self.device == "cuda" and not torch.cuda.is_available():
            raise SduError("torch finds no GPU. `sdu doctor` says why; or choose the device cpu.")

    def read[Row: Record](self, source: Source, shape: type[Row]) -> Rows[Row]:
        return read_rows(source, shape, columns=self.columns, tofu=Path(self.tofu) if self.tofu else None)

    def read_rows_or_text(self, source: Source) -> Rows[QA]:
        rows = read_rows_or_text(source, columns=self.columns, tofu=Path(self.tofu) if self.tofu else None)
        if not rows.rows[0].question:
            self.observer.note(f"{rows.name}: plain text, in {len(rows.rows)} passages")
        return rows

    def changes(self) -> list[str]:
        """What was chosen that changes a model's output, and not only its rounding."""
        return [
            name for name in ("system", "chat_template", "tokenizer", "precision") if getattr(self, name) is not None
        ]

    def read_targets(self, source: Source) -> Rows[Target]:
        check_targets(targets := self.read(source, Target))
        return targets


class Checkpoint:
    """A model as the user has it. Each `load` gives a copy of its own, so the user's is never changed."""

    def __init__(self, source: ModelSource, setup: Setup) -> None:
        chosen = PromptFormat(system=setup.system, template=setup.chat_template)
        tokenizer = load_tokenizer(find_tokenizer(str(setup.tokenizer))) if setup.tokenizer else None
        self._files: ModelFiles | None = None
        self._network: Any = None
        if isinstance(source, str | Path):
            self.name, self._files = str(source), find_model(str(source))
            self.chat = load_chat(self._files.folder, chosen, tokenizer)
            stored, place = _stored_dtype(self._files.folder), "cuda" if torch.cuda.is_available() else "cpu"
        elif isinstance(source, tuple) and len(source) == 2 and isinstance(source[0], torch.nn.Module):
            network: Any = source[0]
            self.name, self._network = f"{type(network).__name__} in memory", network
            stops = getattr(network.generation_config, "eos_token_id", None)
            self.chat = Chat(tokenizer or source[1], stops, chosen)
            stored, place = network.dtype, "cuda" if network.device.type == "cuda" else "cpu"
        else:
            raise SduError("Give a model as a folder, a Hub id, or a pair (model, tokenizer).")
        device: Any = setup.device or place
        # An unlearning that moved finer weights a little, float16 ones too, would be rounded away in bfloat16.
        fits_bfloat16 = device == "cuda" and stored == torch.bfloat16 and torch.cuda.is_bf16_supported(False)
        self.runtime = Runtime(
            device,
            setup.precision or ("bfloat16" if fits_bfloat16 else "float32"),
            setup.micro_batch_tokens,
            setup.observer.advanced,
            setup.gradient_checkpointing,
        )
        prompts = "its chat template" if setup.chat_template is None else "the given template"
        prompts = prompts if self.chat.template else "no chat template"
        setup.observer.note(f"{self.name}: on {device}, in {self.runtime.precision}, with {prompts}")

    @cached_property
    def version(self) -> str:
        return self._files.version if self._files else f"sha256:{hash_weights(self._network)}"

    @property
    def key(self) -> object:
        """All that decides what the model says."""
        # Weights do not say which adapters are on, nor how strongly.
        switches = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
        config = self._network and (
            self._network.config.to_json_string(),
            [[getattr(m, name) for name in switches] for m in self._network.modules() if hasattr(m, "lora_A")],
        )
        return (self.version, config, self.chat.version, self.runtime.device, self.runtime.precision)

    @property
    def description(self) -> str:
        return f"{self.name.partition('@')[0]}@{self.version}, in {self.runtime.precision}"

    def is_at(self, folder: Path) -> bool:
        own = [self._files.folder, adapter_base(self._files.folder)] if self._files else []
        return any(path.resolve() == folder.resolve() for path in own if path)

    def load(self) -> Model:
        if self._files:
            return load_model(self._files.folder, self.runtime, self.chat)
        release_freed_memory(self._network.num_parameters())
        network: Any = copy.deepcopy(self._network)
        network.zero_grad()
        for weight in network.parameters():  # `to` would round the buffers too, and with them rotary positions
            weight.data = weight.data.to(weight_dtype(self.runtime))
        return Model(network.to(self.runtime.device), self.chat, self.runtime)

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """A folder that holds the whole model."""
        if self._files and not adapter_base(self._files.folder):
            yield self._files.folder
            return
        with TemporaryDirectory() as folder:
            self.load().save(Path(folder))
            yield Path(folder)


def check_lengths(model: Model, rows: Rows[Any], new_tokens: int = 0, chats: Sequence[Chat] = ()) -> None:
    """Each row must fit the model whole, and so must its question with `new_tokens` after it."""
    for chat in (model.chat, *chats):
        for start in range(0, len(rows.rows), 1024):
            examples = chat.examples(rows.rows[start : start + 1024])
            for place, example in zip(rows.places[start:], examples, strict=False):
                limit = f"and this model's context is {model.max_length}"
                if (tokens := len(example.context)) > model.max_length:
                    raise SduError(f"{place} takes {tokens} tokens, {limit}. Shorten it or split it.")
                if (tokens := len(example.prompt) + new_tokens - 1) > model.max_length:
                    raise SduError(f"{place} takes {tokens} tokens with its output, {limit}. Lower --max-new-tokens.")


def _stored_dtype(folder: Path) -> torch.dtype | None:
    try:
        return AutoConfig.from_pretrained(adapter_base(folder) or folder, trust_remote_code=False).dtype
    except Exception as error:  # a damaged file can raise anything
        raise SduError(f"Cannot load the model in {folder}: {first_line(error)}") from error
