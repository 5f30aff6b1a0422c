extends: existence
message: "Say 'row', not '%s'. The verb is fine."
level: error
ignorecase: true
raw:
  # After a word that introduces a noun
  - (?<=\b(?:a|an|the|each|every|any|all|no|some|many|few|more|most|these|those|its|their|your|our|of|per|in|for|from|with|on|by|one|two|million|bad|new|old|same|other|next|last|first|single|duplicate|missing|input|output|\d+|\w{2,}ed)\s+)records?\b
  # or with no object after it, and no subject before it
  - '|(?<!\b(?:to|can|must|may|it|we|you|they|not|DNS|CNAME|MX|TXT|SRV|AAAA|log|TLS|track|world)\s+)\brecords?(?=\s*(?:[.,:;!?)''’]|$)|\s+(?:are|is|were|was|have|has|can|may|must|and|or|that\s+(?:are|have|fail)|from|in|into|to|of|per|with|without|by|at|as|on|for|twice|again|once|count|IDs?|\w+ly)\b)'
  # or as the subject of a sentence.
  - '|(?<=^|[.!?]\s+)records\b'
