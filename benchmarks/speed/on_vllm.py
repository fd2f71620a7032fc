"""vLLM as a second baseline for sampling, with its own defaults: compiled, and sharing prefixes. It starts untimed."""

import os
from collections.abc import Sequence
from pathlib import Path

from sdu.engine.chat import Tokens
from sdu.engine.load import load_chat
from sdu.engine.settings import Runtime, Sampling
from sdu.engine.vllm_process import VLLM_ENVIRONMENT


class Vllm:
    def __init__(self, folder: Path, runtime: Runtime) -> None:
        os.environ.update(VLLM_ENVIRONMENT | {"VLLM_LOGGING_STREAM": "ext://sys.stderr"})
        from vllm import LLM

        self.chat = load_chat(folder)
        self._engine = LLM(
            str(folder),
            dtype="float32" if runtime.precision == "float32" else "bfloat16",
            max_model_len=512,
            kv_cache_memory_bytes=2**32,
            gpu_memory_utilization=0.3,
            generation_config="vllm",
        )
        self.generate(self.chat.prompts(["Are you warm?"]), Sampling(temperature=1, samples=4, max_new_tokens=4))

    def generate(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[list[str]]:
        from vllm import SamplingParams

        how = SamplingParams(
            n=sampling.samples,
            temperature=sampling.temperature,
            max_tokens=sampling.max_new_tokens,
            stop_token_ids=self.chat.stop_tokens,
            detokenize=False,
        )
        written = self._engine.generate([{"prompt_token_ids": list(prompt)} for prompt in prompts], how, use_tqdm=False)
        return [[self.chat.decode(sample.token_ids) for sample in of_prompt.outputs] for of_prompt in written]

    def close(self) -> None:
        self._engine.llm_engine.engine_core.shutdown()
