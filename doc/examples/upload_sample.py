import json
from pathlib import Path

import rowmark

sample = Path("sample-reviews.jsonl")
if not sample.exists():
    texts = ["Good.", "Broke in a week.", "Too loud.", ""]
    rows = ({"id": n, "text": texts[n % 4]} for n in range(1000))
    sample.write_text("\n".join(map(json.dumps, rows)))
rowmark.run(sample, None, "s3://my-bucket/reviews/")  # Refuses a folder that has other data.
