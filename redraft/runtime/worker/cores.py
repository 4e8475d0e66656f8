"""How many threads are worth running."""

import ctypes
import math
import os
from pathlib import Path

import torch

# Symbols that are looked up through this library come from torch's own copy of OpenMP.
_TORCH = ctypes.CDLL(torch._C.__file__)


def usable_cores(cgroup_limit: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """Return torch's number of threads, which follows OMP_NUM_THREADS, but no more than the
    process's affinity mask and its CPU quota allow."""
    limits = [torch.get_num_threads()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    try:
        quota, period = cgroup_limit.read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no such file, or a quota of "max"
        pass
    return min(limits)


def limit_this_thread(threads: int) -> int:
    """Set how many threads torch's ops may use when this thread calls them. Return the old number.

    torch.set_num_threads would also set it for every thread that starts later.
    """
    # This must come first, since it is what gives a new thread its default.
    before = torch.get_num_threads()
    _TORCH.omp_set_num_threads(threads)
    return before
