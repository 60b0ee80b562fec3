name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

jobs:
  # Lint, the Rust tests, the installs, and the tests that need real servers
  everything:
    runs-on: ubuntu-latest
    container: rust:bookworm # Debian, with Python 3.11
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: |
          apt-get update -qq
          apt-get install -y -qq python3-dev python3-venv
          rustup component add clippy rustfmt
          git config --global --add safe.directory '*'
      - run: .ci/run

  # The core reads strings in place, which the stable ABI does not allow: a wheel for each CPython.
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, macos-15-intel, windows-latest]
        python: ["3.11", "3.12", "3.13", "3.14", "3.15"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: PyO3/maturin-action@v1
        with:
          manylinux: "2_28"
          args: >-
            --release --locked --out dist
            --interpreter ${{ runner.os == 'Windows' && 'python' || format('python{0}', matrix.python) }}
      - name: Install the wheel
        run: |
          python -m pip install uv
          python -m uv pip install --system --group dev dist/*.whl
      - name: Test
        run: python -m pytest -q -m "not slow and not servers"
      - name: Benchmark
        run: python -m pytest -q benches -m "not slow and not servers" --benchmark-quiet
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}-${{ matrix.python }}
          path: dist

  sdist:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: PyO3/maturin-action@v1
        with:
          command: sdist
          args: --out dist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist
