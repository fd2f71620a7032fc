#!/usr/bin/env bash
# Runs `sdu reproduce` with these arguments: in the container if Docker can use a GPU, or else in .venv.
# It builds or installs what it needs. SDU_MODE=container or SDU_MODE=local makes the choice for it.
set -euo pipefail
unset CDPATH

script=${BASH_SOURCE[0]}
while [[ -L $script ]]; do # macOS has no readlink -f
  link=$(readlink "$script")
  if [[ $link == /* ]]; then script=$link; else script=$(dirname "$script")/$link; fi
done
# shellcheck source=scripts/environment.sh
source "$(dirname "$script")/scripts/environment.sh"
# shellcheck source=scripts/container.sh
source "$root/scripts/container.sh"

driver=$(driver_version)
case ${SDU_MODE:-auto} in
  auto) obstacle=$(container_obstacle "$driver") ;;
  local) obstacle="SDU_MODE is local." ;;
  container) obstacle= ;;
  *) die "SDU_MODE is $SDU_MODE. Make it container, local or auto." ;;
esac

if [[ -z $obstacle ]]; then
  if [[ ${SDU_MODE:-} == container ]]; then why="SDU_MODE is container"; else why="Docker can use the GPU"; fi
  echo "Running in the container, because $why." >&2
  exec_in_container "$driver" reproduce "$@"
fi

echo "Running in $venv, because $obstacle" >&2
# vLLM is several gigabytes, and is used only on a GPU. Without it, the engine paraphrases.
if driver_fits "$driver" && [[ $release == "$project_release" ]]; then install_sdu vllm; else install_sdu; fi
exec "$venv/bin/sdu" reproduce "$@"
