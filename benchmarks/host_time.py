"""The host's serial time in a decode step at batch 1, against an earlier commit's.

That is the time from the end of one step on the device to the launch of the next, during which a
GPU stands idle. Both trees run on their own double of TensorRT, with a model of 32 layers and a
GPU's default tree. They take turns, each in a process of its own.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CASES = {
    "the default: greedy, with the tree size chosen in each step": {},
    "greedy, 32 nodes": {"tree_size": 32},
    "greedy, 1 node": {"tree_size": 1},
    "temperature and top_p, 32 nodes": {"tree_size": 32, "temperature": 0.7, "top_p": 0.9},
}
LIMITS = {"beams": 8, "draft_len": 5, "max_nodes": 32, "max_seq_len": 256, "max_batch_size": 8}


def record_gaps(gpu_class):
    """Patch the stand-in GPU's class, and return a list that then fills with the seconds from
    each synchronisation to the next replay."""
    capture = gpu_class.capture
    synchronize = gpu_class.synchronize
    gaps = []
    synchronized_at = 0.0

    def timed_capture(device, work):
        replay = capture(device, work)

        def timed_replay():
            gaps.append(time.perf_counter() - synchronized_at)
            replay()

        return timed_replay

    def timed_synchronize(device, *until):
        nonlocal synchronized_at
        synchronize(device, *until)
        synchronized_at = time.perf_counter()

    gpu_class.capture = timed_capture
    gpu_class.synchronize = timed_synchronize
    return gaps


def serve_measurements():
    """Answer each line of settings with the serial time of each replayed step of one request.

    This runs in the earlier commit's tree too, so it may import only what both commits have.
    """
    import torch

    from redraft import SamplingParams
    from tests.support import engines, tiny

    torch.set_num_threads(1)
    gpu_class = getattr(engines, "StandInGpu", None) or engines.tensorrt_double.StandInGpu
    gaps = record_gaps(gpu_class)
    # The stand-in's work is done at once, since deferring it would take the host's time.
    cpu_class = gpu_class.__base__
    gpu_class.scope = cpu_class.scope
    stand_in_gpu = sys.modules.get("tests.support.stand_in_gpu")
    if stand_in_gpu is not None:
        stand_in_gpu.Stream.enqueue = lambda stream, work: work()
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny.random_model(num_hidden_layers=32)
        engine = engines.engine_for(model, Path(scratch), engines.DOUBLE, **LIMITS)
        for line in sys.stdin:
            gaps.clear()
            params = SamplingParams(max_tokens=60, ignore_eos=True, seed=0, **json.loads(line))
            for _ in engine.stream(tiny.random_prompts([100])[0], params):
                pass
            print(json.dumps(gaps), flush=True)


def start_child(tree):
    """Start a process that serves measurements of the source in the folder `tree`."""
    return subprocess.Popen(
        [sys.executable, __file__, "--child"],
        env=os.environ | {"PYTHONPATH": str(tree)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def measure(child, settings):
    """Return the serial seconds of each replayed step of one request."""
    print(json.dumps(settings), file=child.stdin, flush=True)
    return json.loads(child.stdout.readline())


def compare(name, settings, old_child, new_child, rounds):
    # The first request captures the graphs, and does not count.
    measure(old_child, settings)
    measure(new_child, settings)
    old_gaps = []
    new_gaps = []
    for _ in range(rounds):
        old_gaps += measure(old_child, settings)
        new_gaps += measure(new_child, settings)
    old_ms = 1000 * statistics.median(old_gaps)
    new_ms = 1000 * statistics.median(new_gaps)
    print(f"{name}: {old_ms:.3f} ms then, {new_ms:.3f} ms now, ratio {new_ms / old_ms:.2f}")


def main(commit, rounds):
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        print("Building both engines ...", file=sys.stderr)
        with start_child(earlier) as old_child, start_child(ROOT) as new_child:
            for name, settings in CASES.items():
                compare(name, settings, old_child, new_child, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="5a870df")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        serve_measurements()
    else:
        main(arguments.commit, arguments.rounds)
