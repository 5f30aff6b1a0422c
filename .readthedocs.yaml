version: 2
build:
  os: ubuntu-24.04
  tools:
    python: "3.12"
  commands:
    - make html PYTHON=python
    - mkdir -p $READTHEDOCS_OUTPUT && cp -r _build/html $READTHEDOCS_OUTPUT/html
