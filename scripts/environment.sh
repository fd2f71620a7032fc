# shellcheck shell=bash
# Sourced by the scripts that need sdu installed. It keeps one virtual environment in the checkout.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

# install_sdu [EXTRA]: does nothing once it has succeeded, until the requirements change.
install_sdu() {
  local python=${PYTHON:-python3} stamp=$venv/installed-${1:-core} wanted
  wanted="$root $(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)"
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return

  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    echo "error: sdu needs Python 3.11 or later. Install it, or name it with PYTHON=/path/to/python." >&2
    exit 2
  fi
  echo "Installing sdu in $venv. The first time takes a few minutes." >&2
  if ! { "$python" -m venv "$venv" &&
    "$venv/bin/python" -m pip install --quiet --constraint "$root/constraints.txt" --editable "$root${1:+[$1]}"; } >&2; then
    echo "error: the installation failed, for the reason above. Mend that and run this again." >&2
    exit 2
  fi
  echo "$wanted" >"$stamp"
}
