version: 2
build:
  os: ubuntu-24.04
  tools:
    python: "3.12"
  commands:
    - python -m pip install --upgrade "pip>=25.1" # For --group.
    - python -m pip install . --group site
    # Read the Docs rejects a build that leaves _build/html in the checkout.
    - python -m sphinx -n -W -c . -b html doc $READTHEDOCS_OUTPUT/html
