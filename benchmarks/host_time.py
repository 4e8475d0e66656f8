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


def serve_measurements():
    """Answer each line of settings with the serial time of each replayed step of one request."""
    import torch

    from redraft import SamplingParams
    from redraft.runtime.worker.device import Cpu
    from tests.support import engines, tiny

    # Wherever this commit keeps it.
    StandInGpu = getattr(engines, "StandInGpu", None) or engines.tensorrt_double.StandInGpu
    torch.set_num_threads(1)
    capture, synchronize, finished, gaps = StandInGpu.capture, StandInGpu.synchronize, [0.0], []

    def timed_capture(device, work):
        replay = capture(device, work)
        return lambda: (gaps.append(time.perf_counter() - finished[0]), replay())

    def timed_synchronize(device, *until):
        synchronize(device, *until)
        finished[0] = time.perf_counter()

    StandInGpu.capture = timed_capture
    StandInGpu.synchronize = timed_synchronize
    # Nothing is deferred, since that would take the host's time.
    StandInGpu.scope = Cpu.scope
    if stand_in := sys.modules.get("tests.support.stand_in_gpu"):
        stand_in.Stream.enqueue = lambda stream, work: work()
    limits = {"beams": 8, "draft_len": 5, "max_nodes": 32, "max_seq_len": 256, "max_batch_size": 8}
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny.random_model(num_hidden_layers=32)
        engine = engines.engine_for(model, Path(scratch), engines.DOUBLE, **limits)
        for line in sys.stdin:
            gaps.clear()
            params = SamplingParams(max_tokens=60, ignore_eos=True, seed=0, **json.loads(line))
            for _ in engine.stream(tiny.random_prompts([100])[0], params):
                pass
            print(json.dumps(gaps), flush=True)


def start(tree):
    command = [sys.executable, __file__, "--child"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(tree)}, **pipes)


def measure(child, settings):
    print(json.dumps(settings), file=child.stdin, flush=True)
    return json.loads(child.stdout.readline())


def main(commit, rounds):
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        print("Building both engines ...", file=sys.stderr)
        with start(earlier) as then, start(ROOT) as now:
            for name, settings in CASES.items():
                found = [[measure(c, settings) for c in (then, now)] for _ in range(1 + rounds)]
                old, new = (
                    1000 * statistics.median(gap for each in side for gap in each)
                    for side in zip(*found[1:], strict=True)
                )
                print(f"{name}: {old:.3f} ms then, {new:.3f} ms now, ratio {new / old:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="5a870df")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    serve_measurements() if arguments.child else main(arguments.commit, arguments.rounds)
