#!/usr/bin/env bash
# Builds the real Dockerfile on stand-ins for its two base images, and tests the image. It needs no Docker engine or GPU.
# Run it as root, with buildah, debootstrap and micromamba installed. Arguments go to `buildah build`.
# pip in the build is given PIP_CERT and PIP_INDEX_URL, and debootstrap DEBIAN_MIRROR, if they are set.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
base=localhost/sdu-stand-in python=localhost/sdu-python image=localhost/sdu stranger=54321:54321

step() { echo "== [$SECONDS s] $*"; }
fail() {
  echo "error: $*" >&2
  exit 1
}

[[ $EUID == 0 ]] || fail "run this as root: it mounts, and changes root and user."
for tool in buildah debootstrap micromamba; do
  command -v $tool >/dev/null || fail "install $tool first."
done

scratch=$(mktemp -d) container=sdu-check-$$
clean_up() {
  buildah rm $container >/dev/null 2>&1 || true
  rm -rf --one-file-system "$scratch"
}
trap clean_up EXIT

make_base() {
  local tree=$scratch/base
  debootstrap --variant=minbase bookworm "$tree" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} | tail -n 1
  buildah from --name $container scratch
  buildah add $container "$tree" /
  buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin $container
  buildah commit --quiet --rm $container $base
}

# Like the real one, it has Python in /usr/local, and no bytecode.
make_python() {
  local tree=$scratch/python
  micromamba create --quiet --yes --always-copy --prefix "$tree" --relocate-prefix /usr/local \
    --override-channels --channel conda-forge "python=$(<"$root/.python-version")"
  find "$tree" -name '*.pyc' -delete
  buildah from --name $container scratch
  buildah add $container "$tree" /usr/local
  buildah commit --quiet --rm $container $python
}

# Mounted for the build alone, so that the image keeps nothing of this machine.
build_options=(--isolation chroot --pull-never --layers --force-rm
  --build-arg "BASE_IMAGE=$base" --build-arg "PYTHON_IMAGE=$python"
  --volume "$scratch/pip.conf:/etc/pip.conf:ro" ${PIP_CERT:+--volume "$PIP_CERT:/etc/pip.crt:ro"} "$@")
printf '%s\n' '[global]' "${PIP_CERT:+cert = /etc/pip.crt}" "${PIP_INDEX_URL:+index-url = $PIP_INDEX_URL}" \
  >"$scratch/pip.conf"

# build FOLDER TAG COMMIT: leaves a fresh container of the result.
build() {
  buildah build "${build_options[@]}" --build-arg "SDU_COMMIT=$3" --tag "$2" "$1"
  buildah rm $container >/dev/null 2>&1 || true
  buildah from --pull-never --name $container "$2"
}
config() { buildah inspect --type image --format "{{range .OCIv1.Config.$1}}{{println .}}{{end}}" $image | grep .; }
setting() { buildah inspect --type image --format "{{.OCIv1.Config.$1}}" $image; }
run() { unshare --net buildah run --isolation chroot --user $stranger $container -- "$@"; }

# buildah cannot make the root read-only, so this does what Apptainer does. The command is process 1.
# Like `exec`, it replaces the shell that calls it. /dev/shm has Docker's default size.
exec_read_only() {
  # shellcheck disable=SC2016  # the inner shell expands these
  exec unshare --mount --net --pid --kill-child env --default-signal bash -ec '
    tree=$1 scratch=$2
    shift 2
    mount --bind -o ro "$tree" "$tree"
    mount -t proc proc "$tree/proc"
    mount --rbind /dev "$tree/dev"
    mount -t tmpfs -o size=64m shm "$tree/dev/shm"
    mount -t tmpfs tmp "$tree/tmp"
    mount --bind "$scratch/runs" "$tree/sdu/runs"
    mount --bind "$scratch/cache" "$tree/cache"
    exec chroot "$@"' bash "$tree" "$scratch" --userspec=$stranger "$tree" \
    env --ignore-environment --chdir "$(setting WorkingDir)" "${environment[@]}" "$threads" "$@"
}
# An exit status of 0 alone might come from an entry point that does nothing.
passes() {
  if ("$@" reproduce --smoke) &>"$scratch/log"; then grep '^PASS\.' "$scratch/log" && return; fi
  fail "the smoke run did not pass: $(<"$scratch/log")"
}

step "Build $image on $base"
buildah inspect --type image $base >/dev/null 2>&1 || make_base
buildah inspect --type image $python >/dev/null 2>&1 || make_python
commit=$(git -C "$root" describe --always --dirty --abbrev=40 2>/dev/null || true)
build "$root" $image "$commit"
tree=$(buildah mount $container) threads=OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
mapfile -t entry_point < <(config Entrypoint)
mapfile -t environment < <(config Env)

step "The default user is not root, and the uid of the checks is unknown to the image"
[[ $(buildah run --isolation chroot $container -- id -u) -gt 0 ]] || fail "the image runs as root."
! grep -q ":${stranger%:*}:" "$tree/etc/passwd" || fail "the image knows the uid ${stranger%:*}."

step "The smoke run: unknown uid, no network, no mounts"
passes run env "$threads" "${entry_point[@]}"
[[ -s $tree/sdu/runs/smoke/results.json ]] || fail "the run is not in /sdu/runs/smoke."

step "Read-only root: the stop signal ends a run within the 10 s that Docker allows"
install --directory --owner "${stranger%:*}" "$scratch/runs" "$scratch/cache"
: >"$scratch/log"
(exec_read_only "${entry_point[@]}" reproduce --smoke) &>"$scratch/log" &
job=$!
until grep -q '^\[' "$scratch/log"; do
  kill -0 $job 2>/dev/null || fail "the run did not start: $(<"$scratch/log")"
  sleep 0.2
done
pkill --signal "$(setting StopSignal)" --parent $job
if ! timeout 10 tail --pid $job --follow /dev/null; then
  kill -KILL $job
  fail "the run ignored the stop signal."
fi
! wait $job || fail "the stopped run reported a pass."

step "Read-only root: the run resumes to a pass, in the mounted folder"
passes exec_read_only "${entry_point[@]}"
grep -q reused "$scratch/log" || fail "the run started afresh."
[[ $(stat -c %u:%g "$scratch/runs/smoke/results.json") == "$stranger" ]] || fail "the output is not the user's."

step "Read-only root: vLLM loads from stored bytecode, the caches are writable, and C compiles"
(exec_read_only python - <"$root/docker/probe.py") || fail "docker/probe.py failed in the image."

step "A change of code and commit reinstalls no package"
installed() { run sh -c 'stat -c %Y /usr/local/venv/lib/python3.??/site-packages/torch-*.dist-info/RECORD'; }
before=$(installed)
mkdir "$scratch/changed"
cp -a "$root"/{Dockerfile,.dockerignore,docker,expected_results,sdu,LICENSE,README.md,pyproject.toml} "$scratch/changed"
echo 'CHANGED = True' >>"$scratch/changed/sdu/__init__.py"
build "$scratch/changed" $image-changed changed >/dev/null
run python -c 'import os, sdu; assert sdu.CHANGED and os.environ["SDU_COMMIT"] == "changed"'
[[ $(installed) == "$before" ]] || fail "torch was installed again."
buildah rm $container >/dev/null
buildah rmi $image-changed >/dev/null

step "All passed. The layers are kept for the next time: buildah rmi $image $base $python frees them."
