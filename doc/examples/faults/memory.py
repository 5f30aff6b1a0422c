import os
import time

import psutil
import ray

# Let Ray's memory monitor act 2 GB above what this machine uses now.
memory = psutil.virtual_memory()
limit = memory.total - memory.available + 2e9
os.environ["RAY_memory_usage_threshold"] = str(limit / memory.total)
sizes = {"_memory": 1.5e9, "object_store_memory": 80e6}
ray.init(address="local", num_cpus=2, include_dashboard=False, **sizes)


def use_memory(gigabytes, seconds):
    held = b"." * int(gigabytes * 1e9)
    time.sleep(seconds)
    return len(held)
