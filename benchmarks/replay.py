"""How many decode steps replay a CUDA graph, and the padding that this costs, in a simulation."""

import json
import tempfile
from pathlib import Path

import torch

from redraft.runtime.worker.executors.tensorrt import RTX_RUNS_TO_CAPTURE
from tests.support.traffic import gpu_sized_manifest, simulate

if __name__ == "__main__":
    torch.set_num_threads(1)
    for batch in (8, 32):
        with tempfile.TemporaryDirectory() as scratch:
            manifest = gpu_sized_manifest(Path(scratch), batch)
        for library, runs in (("tensorrt", 1), ("tensorrt_rtx", RTX_RUNS_TO_CAPTURE)):
            figures = {name: round(value, 3) for name, value in simulate(manifest, runs).items()}
            print(json.dumps({"max_batch_size": batch, "library": library, **figures}), flush=True)
