"""The host's serial time in a decode step, against an earlier commit's.

That is the time from the end of one step on the device to the launch of the next, during which a
GPU stands idle. The core, the scheduler and the worker are real. The engine is a stand-in that
accepts draft tokens at random, and reports the times of an 8B model on a GPU, so the policy chooses
a GPU's trees. Both commits take turns, each in a process of its own.
"""

import argparse
import inspect
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).resolve().parents[1]
TOP_P = {"temperature": 0.7, "top_p": 0.9}
# The cases for each kind of cache: a number of requests, and their settings.
CASES = {
    "linear": {"1 request": (1, {}), "1 request with top-p": (1, TOP_P), "32 requests": (32, {})},
    "paged": {"32 requests": (32, {})},
}
LIMITS = {"beams": 8, "draft_len": 5, "max_nodes": 32, "max_seq_len": 4096, "max_batch_size": 32}
VOCABULARY = 2048
PROMPT_TOKENS = 500
STEPS = 100  # that are timed in each round


def made_up_core(folder, cache):
    """Return a core around the stand-in engine, and a list that gets the time of each launch.

    This runs in the earlier commit's tree too, so it may use only what both commits have.
    """
    from redraft.format.manifest import Manifest
    from redraft.runtime.core import EngineCore
    from redraft.runtime.worker import device, runner
    from redraft.runtime.worker.worker import Worker
    from tests.support import engines, tiny, traffic

    model = tiny.random_model(vocab_size=VOCABULARY, max_position_embeddings=4096)
    checkpoint = tiny.save(model, folder / "model", tokenizer=False)
    drafter = tiny.save_bigram_drafter(model, folder / "drafter")
    options = LIMITS | {"kv_cache": cache, "chunk": 512}
    manifest = Manifest.read(engines.build(checkpoint, folder / "e", "torch", drafter, **options))

    engine = traffic.MadeUpEngine(runs_to_settle=1, rng=random.Random(0))
    device.time = runner.time = SimpleNamespace(perf_counter=lambda: engine.seconds)
    launches = []
    launch = engine.launch

    def timed_launch(profile, tensors):
        launches.append(time.perf_counter())
        launch(profile, tensors)
        # The accepted nodes are not the tree's first, so the cache has gaps to close.
        path = tensors["accepted_path"].numpy()
        path += (path > 0) & (path.max(1) + 1 < tensors["tree_sizes"].numpy())[:, None]

    engine.launch = timed_launch
    return EngineCore(manifest, Worker(manifest, [runner.Runner(manifest, engine)])), launches


def serial_seconds(core, launches, requests, settings):
    """The time from the start of each step to its launch, once every prompt has been read."""
    from redraft import SamplingParams
    from redraft.runtime.request import Request

    params = SamplingParams(ignore_eos=True, seed=0, **settings)
    prompts = [random.choices(range(VOCABULARY), k=PROMPT_TOKENS) for _ in range(requests)]
    takes_manifest = "manifest" in inspect.signature(Request).parameters  # as at 86fea2c
    extras = (core.manifest, None) if takes_manifest else ()
    added = [Request(prompt, params, *extras) for prompt in prompts]
    handles = [core.add(request) or request for request in added]
    for _ in range(4 * requests + 4):
        core.step()
    seconds = []
    for _ in range(STEPS):
        started = time.perf_counter()
        core.step()
        seconds.append(launches[-1] - started)
    assert core.stats().running == requests
    for handle in handles:
        core.abort(handle)
    while core.stats().busy:
        core.step()
    return seconds


def serve_measurements(cache):
    """Answer each line, which is a case, with the serial time of each of its steps."""
    import torch

    torch.set_num_threads(1)
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        core, launches = made_up_core(Path(scratch), cache)
        for line in sys.stdin:
            print(json.dumps(serial_seconds(core, launches, *json.loads(line))), flush=True)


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
        for cache, cases in CASES.items():
            print(f"Building both engines with a {cache} cache ...", file=sys.stderr)
            with start_child(earlier, cache) as old_child, start_child(ROOT, cache) as new_child:
                for name, case in cases.items():
                    compare(f"{name}, {cache}", case, old_child, new_child, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="86fea2c")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        serve_measurements(arguments.child)
    else:
        main(arguments.commit, arguments.rounds)
