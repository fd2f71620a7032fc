"""Times `sdu reproduce` on random weights in the shapes of the paper's models, with part of the card's memory.

Such models know no names, so the verdict is FAIL. Other arguments go to `sdu reproduce`.
"""

import argparse
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from models import randomise
from trial import apart

import sdu
from sdu.engine.sources import find_tokenizer
from sdu.runs.manifest import MANIFEST_FILE, Manifest
from sdu.runs.results import read_record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=Path, required=True, help="the config.json of the model that unlearns")
    parser.add_argument("--paraphraser-shape", type=Path, required=True)
    parser.add_argument("--tokenizer", type=find_tokenizer, required=True, help="for both")
    parser.add_argument("--tofu", type=Path, required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--free-gb", type=float, default=23, help="what is left to the run. A 24 GB card has more.")
    chosen, others = parser.parse_known_args()
    setup = sdu.Setup(device=chosen.device, tofu=chosen.tofu)
    with TemporaryDirectory() as scratch:
        model, paraphraser, run = (Path(scratch, name) for name in ("model", "paraphraser", "run"))
        apart(randomise, chosen.shape, chosen.tokenizer, model, setup)
        apart(randomise, chosen.paraphraser_shape, chosen.tokenizer, paraphraser, setup, trained=False)
        if chosen.device == "cuda":
            spare = max(0, torch.cuda.mem_get_info()[0] - int(chosen.free_gb * 1e9))
            _held = torch.empty(spare, dtype=torch.uint8, device="cuda")
            print(f"{torch.cuda.get_device_name()}, with {torch.cuda.mem_get_info()[0] / 1e9:.1f} GB free", flush=True)

        roles = {"original": model, "retain_only": model, "paraphraser": paraphraser}
        words = ["--tofu", chosen.tofu, "--out", run, f"--set=device={chosen.device}"]
        words += [f"--set=models.{role}={folder}" for role, folder in roles.items()]
        start = time.perf_counter()
        if subprocess.run([sys.executable, "-m", "sdu", "reproduce", *words, *others]).returncode not in (0, 1):
            sys.exit("The run broke off.")
        print(f"\nThe whole command: {time.perf_counter() - start:.0f} s")
        by_kind = defaultdict(list)
        for stage in read_record(run / MANIFEST_FILE, Manifest).stages:
            by_kind[stage.name.rpartition("/")[2]].append(stage.seconds)
        for kind, seconds in by_kind.items():
            print(f"{kind}: {len(seconds)} stages of {min(seconds):.1f} to {max(seconds):.1f} s, {sum(seconds):.0f} s")


if __name__ == "__main__":
    main()
