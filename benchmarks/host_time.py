"""The host's serial time in a decode step, against an earlier commit's.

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
from contextlib import suppress
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]
# The cases for each kind of cache: a number of requests, and their settings.
ENGINES = {
    "linear": {
        "1 request": (1, {}),
        "1 request, 32 nodes with top-p": (1, {"tree_size": 32, "temperature": 0.7, "top_p": 0.9}),
        "32 requests": (32, {}),
    },
    "paged": {"32 requests": (32, {})},
}
LAYERS = 32
FIRST_STEPS = 6  # of a full batch, in which prompts may still be read
STEPS = 16  # that are timed in each round
LIMITS = {"beams": 8, "draft_len": 5, "max_nodes": 32, "max_seq_len": 256, "max_batch_size": 32}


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


def serve_measurements(cache):
    """Answer each line, a case, with the serial time of each replayed step of the full batch.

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
        model = tiny.random_model(num_hidden_layers=LAYERS)
        engine = engines.engine_for(model, Path(scratch), engines.DOUBLE, kv_cache=cache, **LIMITS)
        for line in sys.stdin:
            requests, settings = json.loads(line)
            params = SamplingParams(ignore_eos=True, seed=0, **settings)
            prompts = tiny.random_prompts([20] * requests)
            print(json.dumps(full_batch_gaps(engine, prompts, params, gaps)), flush=True)


class Enough(Exception):
    """Ends a round."""


def full_batch_gaps(engine, prompts, params, gaps):
    """Generate until enough steps have had every request in them, and return their gaps."""
    core = engine._core
    step = core.step
    kept = []

    def timed_step():
        gaps.clear()
        step()
        if core.stats().running == len(prompts):
            kept.extend(gaps)
        if len(kept) >= FIRST_STEPS + STEPS:
            raise Enough

    with mock.patch.object(core, "step", timed_step), suppress(Enough):
        engine.generate(prompts, params, quiet=True)
    return kept[FIRST_STEPS:]


def start_child(tree, cache):
    """Start a process that serves measurements of the source in the folder `tree`."""
    return subprocess.Popen(
        [sys.executable, __file__, "--child", cache],
        env=os.environ | {"PYTHONPATH": str(tree)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def measure(child, case):
    """Return the serial seconds of each replayed step."""
    print(json.dumps(case), file=child.stdin, flush=True)
    return json.loads(child.stdout.readline())


def compare(name, case, old_child, new_child, rounds):
    # The first round captures the graphs, and does not count.
    measure(old_child, case)
    measure(new_child, case)
    old_gaps = []
    new_gaps = []
    for _ in range(rounds):
        old_gaps += measure(old_child, case)
        new_gaps += measure(new_child, case)
    old_ms = 1000 * statistics.median(old_gaps)
    new_ms = 1000 * statistics.median(new_gaps)
    print(f"{name}: {old_ms:.3f} ms then, {new_ms:.3f} ms now, ratio {new_ms / old_ms:.2f}")


def main(commit, rounds):
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        for cache, cases in ENGINES.items():
            print(f"Building both engines with a {cache} cache ...", file=sys.stderr)
            with start_child(earlier, cache) as old_child, start_child(ROOT, cache) as new_child:
                for name, case in cases.items():
                    compare(f"{name}, {cache}", case, old_child, new_child, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="86fea2c")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        serve_measurements(arguments.child)
    else:
        main(arguments.commit, arguments.rounds)
