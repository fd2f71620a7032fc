#!/usr/bin/env bash
# Installs sdu in .venv if need be, then runs `sdu reproduce` with these arguments.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/scripts/environment.sh"

# vLLM is several gigabytes, and is used only on a GPU.
if nvidia-smi >/dev/null 2>&1; then install_sdu vllm; else install_sdu; fi
exec "$venv/bin/sdu" reproduce "$@"
