name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    name: All checks and the speed gate
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the gate unpacks its baseline commit
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run

  versions:
    name: Python ${{ matrix.python }}, ${{ matrix.resolution }} versions
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", resolution: lowest-direct }
          - { python: "3.13", resolution: highest }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install uv && uv pip install --system --resolution ${{ matrix.resolution }} -e ".[test]"
      - run: python -m pytest -q -n 2
