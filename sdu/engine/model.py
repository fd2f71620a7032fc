"""A language model, loaded to run on prefix trees."""

import errno
import hashlib
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from sdu.engine.attention import IMPLEMENTATION, Pool, Routes
from sdu.engine.chat import Chat
from sdu.engine.device import release_freed_memory
from sdu.engine.linear import use_onednn
from sdu.engine.settings import Runtime
from sdu.engine.tree import Tree, consecutive, pack
from sdu.errors import SduError, first_line

# The output head runs on this many logits at a time: 256 MB in float32.
_LOGITS_PER_CHUNK = 2**26
# Past any of these, attention or its position encoding stops being the plain causal kind.
_LENGTH_LIMITS = (
    "max_position_embeddings",
    "original_max_position_embeddings",
    "sliding_window",
    "attention_chunk_size",
)
# These act only on large values, which a short probe may not produce.
_SOFT_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")


class Model:
    """Takes over a transformers model, having checked that the tree gives that model's own numbers."""

    def __init__(self, network: Any, chat: Chat, runtime: Runtime) -> None:
        self.network = network.eval()  # dropout would make a row's score depend on the rows it shares with
        self.chat = chat
        self.runtime = runtime
        self.head = network.get_output_embeddings()
        self.device: torch.device = self.head.weight.device
        self.head_chunk = max(1, _LOGITS_PER_CHUNK // len(self.head.weight))
        limits = (getattr(network.config, name, None) for name in _LENGTH_LIMITS)
        self._max_length: float = min(filter(None, limits), default=np.inf)
        self._switch_to_tree()

    def tensor(self, values: ArrayLike) -> Tensor:
        return torch.as_tensor(np.ascontiguousarray(values), device=self.device)

    def hidden_states(self, tree: Tree, pool: Pool | None = None) -> Tensor:
        """[nodes, width]. With a pool, paths name its slots, and the tree's nodes take the next ones."""
        self.check_length(int(tree.positions.max()) + 1)
        output = self.network.base_model(
            input_ids=self.tensor(tree.tokens)[None],
            position_ids=self.tensor(tree.positions)[None],
            use_cache=False,
            routes=Routes(tree, pool, self.device, self.head.weight.dtype),
        )
        if pool is not None:
            pool.used += len(tree.tokens)
        return output.last_hidden_state[0]

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.head(hidden_states).float()

    def check_length(self, tokens: int) -> None:
        if tokens > self._max_length:
            raise SduError(
                f"A text of {tokens} tokens is longer than the {self._max_length} that this model attends to "
                "at once. Shorten it, or lower max_new_tokens."
            )

    def weights_hash(self) -> str:
        digest = hashlib.sha256()
        for parameter in self.network.parameters():
            digest.update(parameter.detach().cpu().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def save(self, folder: Path) -> None:
        # transformers refuses to save some sampling defaults that it is content to load.
        self.network.generation_config = GenerationConfig(eos_token_id=self.chat.stop_tokens)
        try:
            self.network.save_pretrained(folder)
        except SafetensorError as error:  # how safetensors reports a full disk
            code = re.search(r"os error (\d+)", str(error))
            raise OSError(int(code[1]) if code else errno.EIO, first_line(error), str(folder)) from error
        self.chat.tokenizer.save_pretrained(folder)

    @torch.no_grad()
    def _switch_to_tree(self) -> None:
        config = self.network.config
        refusal = f"sdu cannot run {type(self.network).__name__} exactly"
        if any(getattr(config, name, None) for name in _SOFT_CAPS):
            raise SduError(f"{refusal}: it soft-caps its logits. Use a model that does not, such as a Llama.")

        text = self.chat.tokenizer.encode("The author was born in a small town by the sea, long ago.")
        rows = [text[:8], text[:3] + text[-5:]]
        expected = self.network(input_ids=self.tensor(rows), use_cache=False).logits.float()

        self.network.set_attn_implementation(IMPLEMENTATION)
        if self.device.type == "cpu" and self.head.weight.dtype == torch.float32:
            use_onednn(self.network)
        order, tree = next(pack([consecutive(row) for row in rows], 16))
        try:
            found = self.logits(self.hidden_states(tree))[self.tensor(tree.paths)]
        except (TypeError, SduError) as error:
            raise SduError(f"{refusal}: {first_line(error)}") from error
        expected = expected[self.tensor(order)]
        rounding = 1e-3 if self.head.weight.dtype == torch.float32 else 0.15
        if not expected.isfinite().all():
            raise SduError(f"{config.name_or_path} gives outputs that are not finite. Its weights are damaged.")
        if not (found - expected).norm() <= rounding * expected.norm():
            raise SduError(
                f"{refusal}: its packed logits differ from its own. It mixes positions outside attention, "
                "or rescales its logits. Use a model that does neither, such as a Llama."
            )


def weight_dtype(runtime: Runtime) -> torch.dtype:
    return torch.float32 if runtime.precision == "float32" else torch.bfloat16


def load_chat(folder: Path) -> Chat:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # Stop tokens are all that is ever taken from a model's generation settings.
        source = "generation_config.json" if (folder / "generation_config.json").exists() else "config.json"
        stops = GenerationConfig.from_pretrained(folder, source).eos_token_id
        return Chat(tokenizer, [stops] if isinstance(stops, int) else stops or [])
    except Exception as error:  # a damaged file or a template can raise anything
        raise SduError(f"Cannot use the tokenizer or settings in {folder}: {first_line(error)}") from error


def load_model(folder: Path, runtime: Runtime) -> Model:
    release_freed_memory()
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=weight_dtype(runtime),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:  # a damaged file can raise anything
        raise SduError(f"Cannot load the model in {folder}: {first_line(error)}") from error
    network, loading = loaded
    if missing := loading["missing_keys"]:  # transformers would fill them at random
        raise SduError(f"The model in {folder} lacks weights such as {min(missing)}. Save or fetch it again.")
    return Model(network.to(runtime.device), load_chat(folder), runtime)
