name: newest Ray

on:
  schedule:
    - cron: "0 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tips:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make doctest RAY=newest
      - name: Check the error index against that Ray
        run: |
          .venv/bin/uv pip install --python .venv --upgrade-package ray ray
          .venv/bin/pytest tests/site/test_pages.py -k every_error
