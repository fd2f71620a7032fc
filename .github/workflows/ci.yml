name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: Tests, lint and the smoke run, on a CPU
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - name: Install, with torch's CPU build
        run: |
          python -m pip install uv
          uv venv
          uv pip install --torch-backend cpu --constraints constraints.txt --editable '.[dev]'
          echo "$PWD/.venv/bin" >>"$GITHUB_PATH"
      - name: Lint
        run: |
          ruff check
          ruff format --check
          mypy
          scripts/lint-packaging.sh
      # Under CI=true, the tests that need ../shared fail without it. It holds other people's data, which this
      # repository does not carry. Here they skip instead, and -rs lists them.
      - name: Test, except against TOFU and the reference results
        run: CI=false pytest -rs
      - name: Smoke run
        run: sdu reproduce --smoke
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: smoke-report
          path: runs/smoke/report.html

  image:
    name: The CUDA image, and the smoke run in it
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Free the disk, of which the build needs more than a hosted runner promises
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /usr/share/swift /opt/hostedtoolcache
          docker image prune --all --force
          df -h /
      - name: Build, and run as this user with mounts
        run: SDU_MODE=container ./reproduce.sh --smoke
      - name: Run as an unknown uid, with no network and a read-only root
        run: >-
          docker run --rm --user 54321:54321 --network none --read-only --tmpfs /tmp:exec
          sdu reproduce --smoke --out /tmp/run
