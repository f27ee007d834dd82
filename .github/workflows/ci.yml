name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    env:
      PYTHON: python
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # spares the runner several gigabytes of CUDA
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - if: runner.os == 'Windows'
        run: choco install make
      - if: matrix.os == 'ubuntu-latest'
        run: bash .ci/run
      - if: matrix.os != 'ubuntu-latest'
        run: make test
