import numpy as np
import ray

# An object store of 100 MB, on a disk that Ray takes for full at any level of use.
full = {"local_fs_capacity_threshold": 0.0001, "oom_grace_period_s": 1}
ray.init(address="local", num_cpus=2, object_store_memory=100e6, _system_config=full)


def ten_megabytes(value):
    return np.full(10_000_000, value, np.uint8)
