"""Sampling on vLLM, in a child process: it has no shutdown, and gives its memory back only by exiting."""

import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE, Popen, TimeoutExpired
from tempfile import TemporaryDirectory
from threading import Thread

from sdu.engine.settings import Runtime, Sampling
from sdu.hashing import derive_seed

# A vLLM that hangs must not hang the run. It gets this long to start, and then a slow machine's pace.
_START_SECONDS, _TOKENS_PER_SECOND = 30 * 60, 50
# Room for dozens of samples at once, and small enough that a 7B model fits a 24 GB card beside it.
_CACHE_BYTES = 2**30
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it would need nvcc at run time
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # one process, whose scheduling repeats from run to run
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


class VllmUnavailable(Exception):
    pass


def generate_on_vllm(
    folder: Path,
    runtime: Runtime,
    prompts: Sequence[Sequence[int]],
    samplings: Sequence[tuple[Sampling, int]],
    stop_tokens: Sequence[int],
    cache_bytes: int = _CACHE_BYTES,
) -> list[list[list[list[int]]]]:
    """For each sampling with its seed, and each prompt, the tokens of each sample, without its stop token."""
    if find_spec("vllm") is None:
        raise VllmUnavailable("vLLM is not installed")
    request = {
        "engine": {
            "model": str(folder),
            "dtype": "float32" if runtime.precision == "float32" else "bfloat16",
            "max_model_len": max(map(len, prompts)) + max(sampling.max_new_tokens for sampling, _ in samplings),
            "kv_cache_memory_bytes": max(cache_bytes, _CACHE_BYTES),
            # It refuses to start unless this share of the card is free, though a fixed cache makes no use of it.
            "gpu_memory_utilization": 0.1,
            "enforce_eager": True,
            "generation_config": "vllm",  # not the model's own sampling defaults
            "load_format": "safetensors",
            "trust_remote_code": False,
        },
        "prompts": [list(prompt) for _ in samplings for prompt in prompts],
        "samplings": [
            {
                "n": sampling.samples,
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "top_k": 0,
                "max_tokens": sampling.max_new_tokens,
                "stop_token_ids": list(stop_tokens),
                "seed": derive_seed(seed, prompt),  # sample i uses this + i, so seeds must lie far apart
            }
            for sampling, seed in samplings
            for prompt in prompts
        ],
    }
    patience = (
        _START_SECONDS + len(prompts) * sum(s.samples * s.max_new_tokens for s, _ in samplings) // _TOKENS_PER_SECOND
    )
    runtime.progress("waiting for vLLM", 0, 1)
    with TemporaryDirectory() as scratch:
        request_file, reply_file, log_file = (Path(scratch, name) for name in ("request", "reply", "log"))
        request_file.write_text(json.dumps(request))
        _run_child([sys.executable, "-P", "-m", __name__, str(request_file), str(reply_file)], log_file, patience)
        if not reply_file.exists():
            lines = log_file.read_text(errors="replace").strip().splitlines() or ["it gave no reason"]
            last_error = next((line for line in reversed(lines) if "Error" in line), lines[-1])
            raise VllmUnavailable(f"vLLM failed: {last_error[:300]}")
        samples = json.loads(reply_file.read_text())
    answers = ([[token for token in tokens if token not in stop_tokens] for tokens in s] for s in samples)
    return [[next(answers) for _ in prompts] for _ in samplings]


def _run_child(command: list[str], log_file: Path, seconds: int) -> None:
    environment = os.environ | VLLM_ENVIRONMENT
    with (
        log_file.open("wb") as log,
        Popen(command, stdin=PIPE, stdout=log, stderr=log, env=environment, start_new_session=True) as child,
    ):
        try:
            child.wait(seconds)
        except TimeoutExpired as error:
            raise VllmUnavailable(f"vLLM gave no answer in {seconds // 60} minutes") from error
        finally:
            # Its workers too, or they would keep the card's memory.
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def _die_with_parent() -> None:
    """The pipe closes however the parent ends. An orphan would hold the card that a resumed run needs."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _serve(request_file: Path, reply_file: Path) -> None:
    from vllm import LLM, SamplingParams
    from vllm.inputs import TokensPrompt

    request = json.loads(request_file.read_text())
    outputs = LLM(**request["engine"]).generate(
        [TokensPrompt(prompt_token_ids=prompt) for prompt in request["prompts"]],
        [SamplingParams(**sampling) for sampling in request["samplings"]],
    )
    unfinished = reply_file.with_suffix(".partial")
    unfinished.write_text(json.dumps([[list(s.token_ids) for s in output.outputs] for output in outputs]))
    unfinished.replace(reply_file)


if __name__ == "__main__":
    Thread(target=_die_with_parent, daemon=True).start()
    _serve(Path(sys.argv[1]), Path(sys.argv[2]))
