"""Time a new process's first token against importing torch, and a second build against a first."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import transformers

from benchmarks.common import built, parser_for

_STARTS = 9


def seconds_to_output(*arguments, env=None):
    """Run Python, and return the time until its first byte of output, or else until it ends."""
    command = [sys.executable, *map(str, arguments)]
    started = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=env)
    with child:
        child.stdout.read(1)
        seconds = time.perf_counter() - started
        child.stdout.read()
    if child.returncode:
        raise SystemExit(f"{' '.join(command)} failed.")
    return seconds


def time_starts(engine):
    run = ("-m", "redraft", "run", engine, "--prompt", "Why is the sky blue?", "--max-tokens", 2)
    import_times = []
    run_times = []
    for _ in range(1 + _STARTS):
        import_times.append(seconds_to_output("-c", "import torch"))
        run_times.append(seconds_to_output(*run))
    # The first round only warms the file cache.
    importing = median(import_times[1:])
    running = median(run_times[1:])
    ratio = running / importing
    print(f"The first token: {running:.2f} s. Importing torch: {importing:.2f} s. {ratio:.2f}")


def time_builds(model):
    """Build two models of random weights in `model`'s shape. The first finds the cache empty."""
    config = transformers.AutoConfig.from_pretrained(model)
    seconds = []
    with tempfile.TemporaryDirectory() as scratch:
        env = os.environ | {"XDG_CACHE_HOME": scratch}
        for folder in (Path(scratch, "first"), Path(scratch, "second")):
            weights = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            weights.save_pretrained(folder)
            transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
            build = ("-m", "redraft", "build", folder, "--out", f"{folder}-engine")
            seconds.append(seconds_to_output(*build, "--drafter", "bundled", env=env))
    first, second = seconds
    print(f"The second build: {second:.1f} s. The first: {first:.1f} s. {second / first:.2f}")


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--no-builds", action="store_true")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    time_starts(built(arguments, "fp32"))
    if not arguments.no_builds:
        time_builds(arguments.model)


if __name__ == "__main__":
    main()
