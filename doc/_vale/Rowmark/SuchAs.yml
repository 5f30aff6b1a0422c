extends: existence
message: "Use 'such as', not '%s', to give examples."
level: error
ignorecase: true
raw:
  - (?<!(?:\b(?:looks?|looked|looking|sounds?|feels?|seems?|acts?|behaves?|would|you|we|they|I|don['’]t)|['’]d)\s+|-)\blike\b
