#!/usr/bin/env bash
# Renews docker/requirements.lock from pyproject.toml and constraints.txt. Pins that still fit are kept.
# Arguments go to `uv pip compile`: --upgrade, or --upgrade-package NAME.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if ! command -v uv >/dev/null; then
  tools=$(mktemp -d)
  trap 'rm -rf "$tools"' EXIT
  "${PYTHON:-python3}" -m venv "$tools"
  "$tools/bin/python" -m pip install --quiet uv
  PATH=$PATH:$tools/bin
fi

# glibc 2.36 is older than the base's, so that the stand-in of docker/check.sh installs the very same wheels.
uv pip compile pyproject.toml docker/build-requirements.txt --extra vllm --extra ray --constraints constraints.txt \
  --python-version "$(<.python-version)" --python-platform x86_64-manylinux_2_36 --no-python-downloads \
  --only-binary :all: --no-binary rouge-score --generate-hashes \
  --custom-compile-command docker/lock.sh --output-file docker/requirements.lock --quiet "$@"
echo "docker/requirements.lock pins $(grep -c '^[a-z0-9].*==' docker/requirements.lock) packages."
