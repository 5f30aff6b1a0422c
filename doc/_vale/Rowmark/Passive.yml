extends: existence
message: "'%s' is passive. Say who does it."
level: error
ignorecase: true
raw:
  # A form of "be" or "get"
  - (?:\b(?:am|is|are|was|were)(?:n['’]t)?|\b(?:be|been|being|gets?|got|gotten|getting)|\b(?:it|that|what|who)['’]s|['’]re)
  # then negation and adverbs
  - (?:\s+(?:not|never|also|always|already|again|all|both|each|even|first|just|later|no\s+longer|now|often|only|sometimes|soon|still|then|thus|well|yet|\w+ly))*\s+
  # then a participle, but no word that only looks like one
  - (?!(?:indeed|need|seed|speed|feed|embed|exceed|proceed|succeed|red|bed|hundred|un(?:bounded|changed|finished|limited|related|affected|tested|expected|used|committed))\b)
  - (?:\w+ed|(?:re|over|under|un|mis)?(?:begun|bound|bought|broken|brought|built|cast|caught|chosen|cut|done|drawn|driven|fed|forgotten|found|frozen|given|grown|held|hidden|hit|kept|known|laid|led|left|lost|made|meant|met|paid|put|read|run|said|seen|sent|set|shown|shut|sold|spent|split|spread|stolen|stood|swept|taken|taught|thought|thrown|told|torn|won|woken|written))\b(?!-)
