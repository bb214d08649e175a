name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.system }}, ${{ matrix.torch }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, macos-latest, windows-latest]
        # These are the oldest release that bnorm supports, and the newest.
        torch: ["torch==2.11.*", "torch"]
    defaults:
      run:
        shell: bash
    env:
      PYTHON: python
      TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - if: runner.os == 'Windows'
        run: choco install make
      - run: make test
      - run: make test-wheel
      - if: runner.os == 'Linux'
        run: make test-cudnn
      - run: make demo

  lowest:
    name: the lowest releases
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test-lowest

  sweep:
    name: the long sweep
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test-sweep
