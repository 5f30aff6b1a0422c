import os
import tempfile

import pyarrow as pa
import pyarrow.parquet as pq

import rowmark

os.chdir(tempfile.mkdtemp())  # A new folder, with 100 rows of sample input.
rows = pa.table({"id": range(100), "text": [f"Review {n}: good." for n in range(100)]})
pq.write_table(rows, "reviews.parquet")
