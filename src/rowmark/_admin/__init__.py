"""Look at a job's checkpoint, and repair it. Nothing here imports Ray."""
