#!/usr/bin/env bash
# Installs sdu and its test tools in .venv if need be, then runs pytest with these arguments.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

install_sdu dev
cd "$root"
exec "$venv/bin/python" -m pytest "$@"
