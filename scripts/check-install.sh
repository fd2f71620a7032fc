#!/usr/bin/env bash
# Installs the last commit away from the checkout, from a wheel and from a git URL, and gives each the smoke run.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$root" source
"$python" -m venv venv
venv/bin/pip install --quiet build
venv/bin/python -m build --outdir dist source >/dev/null # the wheel is made from the sdist, which tests both

for origin in dist/*.whl "git+file://$scratch/source"; do
  echo "Installing $origin"
  venv/bin/pip install --quiet --constraint "$root/constraints.txt" "$origin"
  venv/bin/sdu reproduce --smoke | tail -n 3
  venv/bin/pip uninstall --quiet --yes sdu
  rm -r runs
done
