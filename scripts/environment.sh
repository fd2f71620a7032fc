# shellcheck shell=bash
# Sourced by the scripts that need sdu installed. It keeps one virtual environment in the checkout.

root=$(CDPATH='' cd -P "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

# The status is sdu's own for an unfit machine: 1 would read as a failed check.
die() {
  echo "error: $*" >&2
  exit 2
}

# release_of PYTHON: prints 3.14, say, or nothing if it does not start.
release_of() {
  "$1" -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null || true
}

# The project's release is the last that vLLM and Ray support, so it is preferred to a later one.
project_release=$(<"$root/.python-version")
python=${PYTHON:-python$project_release}
[[ -n ${PYTHON:-}$(release_of "$python") ]] || python=python3
release=$(release_of "$python")

# install_sdu [EXTRA]: does nothing once it has succeeded, until the requirements change.
install_sdu() {
  local stamp=$venv/installed-${1:-core} wanted
  wanted="$root $(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)"
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return

  if [[ ${release#*.} -lt ${project_release#*.} ]]; then
    die "sdu needs Python $project_release or later. Install it, or name it with PYTHON=/path/to/python."
  fi
  # venv would keep the interpreter that it finds there.
  if [[ -e $venv/bin/python && $(release_of "$venv/bin/python") != "$release" ]]; then
    die "$venv was made with another Python than $release. Remove it, and run this again."
  fi
  echo "Installing sdu in $venv. The first time takes a few minutes." >&2
  if ! { "$python" -m venv "$venv" &&
    "$venv/bin/python" -m pip install --quiet --constraint "$root/constraints.txt" --editable "$root${1:+[$1]}"; } >&2; then
    die "the installation failed, for the reason above. Mend that and run this again."
  fi
  echo "$wanted" >"$stamp"
}
