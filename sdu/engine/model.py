"""A language model that runs on prefix trees."""

import errno
import hashlib
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from sdu.engine.attention import IMPLEMENTATION, Routes, soft_cap
from sdu.engine.chat import Chat
from sdu.engine.linear import speed_up_products
from sdu.engine.memory import Budget
from sdu.engine.pool import Pool
from sdu.engine.settings import Runtime
from sdu.engine.taps import states_of
from sdu.engine.tree import Tree, consecutive, pack
from sdu.errors import SduError, first_line

# Past any of these, attention or its position encoding stops being the kind that the probe has checked.
_LENGTH_LIMITS = ("max_position_embeddings", "original_max_position_embeddings", "attention_chunk_size")


class _Reached(Exception):
    """Ends a forward pass at the block whose output is wanted."""


class Model:
    """Takes over a transformers or peft model, having checked that the tree gives that model's own numbers."""

    def __init__(self, network: Any, chat: Chat, runtime: Runtime) -> None:
        network.eval()  # dropout would make a row's score depend on the rows it shares with
        # peft puts its layers inside the network, and is needed again only to merge them.
        self.adapter = network if hasattr(network, "get_base_model") else None
        self.network = network.get_base_model() if self.adapter else network
        self.config = self.network.config.get_text_config()
        self.chat = chat
        self.runtime = runtime
        self.device: torch.device = self.head.weight.device
        self.max_length = min(
            filter(None, (getattr(self.config, name, None) for name in _LENGTH_LIMITS)), default=2**20
        )
        self.budget = Budget(self.config, self.head.weight, runtime)
        self._switch_to_tree()
        if runtime.gradient_checkpointing:
            # transformers' own switch works only in training mode, which would bring dropout back.
            for block in self.blocks:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)

    @property
    def head(self) -> Any:
        return self.network.get_output_embeddings()

    @property
    def blocks(self) -> nn.ModuleList:
        lists = (module for module in self.network.get_decoder().modules() if isinstance(module, nn.ModuleList))
        return next(found for found in lists if len(found) == self.config.num_hidden_layers)

    def mlp_output(self, block: int) -> str:
        """The name of the module that ends a block's MLP, whose matrix is the block's last."""
        weights = [(module, weight) for module in self.blocks[block].modules() for weight in module.parameters(False)]
        last = [module for module, weight in weights if weight.ndim > 1][-1]
        if not isinstance(last, nn.Linear | Conv1D) or any(weight.ndim > 2 for _, weight in weights):
            raise SduError(f"{type(self.network).__name__} has experts, and no one MLP output matrix in a block.")
        return next(name for name, module in self.network.named_modules() if module is last)

    def columns(self, block: int, like_weight: Tensor | None = None) -> Tensor:
        """[columns, width]: a view of the vectors that a block's MLP writes, or of a tensor in its weight's shape."""
        module = self.network.get_submodule(self.mlp_output(block))
        weight = module.weight.detach() if like_weight is None else like_weight
        return weight if isinstance(module, Conv1D) else weight.T

    @property
    def final_norm(self) -> nn.Module:
        return [module for module in self.network.get_decoder().children() if "Norm" in type(module).__name__][-1]

    def tensor(self, values: ArrayLike) -> Tensor:
        # A blocking copy would wait for all the work that a GPU has been given.
        return torch.from_numpy(np.array(values, order="C")).to(self.device, non_blocking=True)

    def hidden_states(self, tree: Tree, pool: Pool | None = None, block: int | None = None) -> Tensor:
        """[nodes, width]: what the head reads, or else what `block` puts out.

        With a pool, paths name its slots, and the tree's nodes take the next ones.
        """
        self.check_length(int(tree.positions.max()) + 1)
        routes = Routes(tree, pool, self.tensor, self.budget)
        if block is not None:
            return _output_of(self.blocks[block], lambda: self._forward(tree, routes))[0]
        return self._forward(tree, routes)

    def logits(self, hidden_states: Tensor, head: nn.Module | None = None) -> Tensor:
        logits = (head or self.head)(hidden_states).float()
        cap = getattr(self.config, "final_logit_softcapping", None)
        return soft_cap(logits, cap) if cap else logits

    def check_length(self, tokens: int) -> None:
        if tokens > self.max_length:
            raise SduError(
                f"A text of {tokens} tokens is longer than the {self.max_length} that this model attends to "
                "at once. Shorten it, or lower max_new_tokens."
            )

    def merge_adapter(self) -> None:
        """Put off until the weights are to change, since in bfloat16 it rounds part of an adapter away."""
        if self.adapter:
            is_off = any(getattr(module, "disable_adapters", None) is True for module in self.network.modules())
            self.network = self.adapter.unload() if is_off else self.adapter.merge_and_unload()
            self.adapter = None

    def save(self, folder: Path) -> None:
        self.merge_adapter()
        # transformers refuses to save some sampling defaults that it is content to load.
        self.network.generation_config = GenerationConfig(eos_token_id=self.chat.stop_tokens)
        try:
            self.network.save_pretrained(folder)
        except SafetensorError as error:  # how safetensors reports a full disk
            code = re.search(r"os error (\d+)", str(error))
            raise OSError(int(code[1]) if code else errno.EIO, first_line(error), str(folder)) from error
        self.chat.save(folder)

    def weights_hash(self) -> str:
        return hash_weights(self.network)

    def _forward(self, tree: Tree, routes: Routes) -> Tensor:
        tokens, positions = self.tensor(tree.tokens)[None], self.tensor(tree.positions)[None]
        output = self.network.base_model(input_ids=tokens, position_ids=positions, use_cache=False, routes=routes)
        return output.last_hidden_state[0]

    @torch.no_grad()
    def _switch_to_tree(self) -> None:
        refusal = f"sdu cannot run {type(self.network).__name__} exactly"
        if any(isinstance(module, nn.Conv1d) for module in self.network.get_decoder().modules()):
            raise SduError(f"{refusal}: it mixes positions by convolution. Use a model that does not, such as a Llama.")
        text = self.chat.tokenizer.encode("The author was born in a small town by the sea, long ago.")
        if max(*text, *self.chat.stop_tokens) >= len(self.head.weight):
            raise SduError(f"The tokenizer has more tokens than {type(self.network).__name__}. Give the model's own.")
        rows = [text[:8], text[:3] + text[-5:]]
        self.network.set_attn_implementation("eager")  # the fused kernels leave out a soft cap
        expected = self.network(input_ids=self.tensor(rows), use_cache=False).logits.float()

        self.network.set_attn_implementation(IMPLEMENTATION)
        if self.device.type == "cpu":
            speed_up_products(self.network, self.head.weight.dtype)
        order, tree = next(pack([consecutive(row) for row in rows], 16))
        routes = Routes(tree, None, self.tensor, self.budget)
        try:
            found = self.logits(self._forward(tree, routes))[self.tensor(tree.paths)]
        except (TypeError, SduError) as error:
            raise SduError(f"{refusal}: {first_line(error)}") from error
        expected = expected[self.tensor(order)]
        rounding = 1e-3 if self.head.weight.dtype == torch.float32 else 0.15
        if not expected.isfinite().all():
            raise SduError(f"{self.network.name_or_path} gives outputs that are not finite. Its weights are damaged.")
        is_close = (found - expected).norm() <= rounding * expected.norm()
        # Rounding can hide a layer that does not attend, and a weak one hides even in float32.
        if routes.uses < self.config.num_hidden_layers or not is_close:
            raise SduError(
                f"{refusal}: its packed logits differ from its own. It mixes positions outside attention, "
                "or rescales its logits. Use a model that does neither, such as a Llama."
            )
        # A model may apply its window through a mask alone, of which the tree never hears.
        window = getattr(self.config, "sliding_window", None)
        if window and not any(routes.windows):
            self.max_length = min(self.max_length, window)


def hash_weights(network: nn.Module) -> str:
    def digest(weight: Tensor) -> bytes:
        return hashlib.sha256(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data).digest()

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return hashlib.sha256(b"".join(threads.map(digest, network.parameters()))).hexdigest()


def _output_of(block: nn.Module, forward: Callable[[], object]) -> Tensor:
    outputs = []

    def stop(module: nn.Module, inputs: object, output: Any) -> None:
        outputs.append(states_of(output))
        raise _Reached

    with block.register_forward_hook(stop), suppress(_Reached):
        forward()
    return outputs[0]
