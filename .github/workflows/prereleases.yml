# Shows whether the caps on Numba and scikit-learn in pyproject.toml can be raised.
name: Pre-releases

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    name: The newest versions of everything, without the caps
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: |
          pip install uv
          printf 'numba\nscikit-learn\n' > "$RUNNER_TEMP/uncapped.txt"
          uv pip install --system --prerelease allow --override "$RUNNER_TEMP/uncapped.txt" -e ".[test]"
      - run: python -m pytest -q -n 2
