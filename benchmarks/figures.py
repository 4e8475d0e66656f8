"""Every timed figure in docs/performance.md, from one command, with its plots.

It takes about two hours on two cores. Each part's output is saved beside the engines as it ends, so
a second run goes on from there. Delete the engines' folder to begin again.
"""

import argparse
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import ENGINES, MODEL, built, results_folder, smollm2
from benchmarks.race import CLASSES


class Part(NamedTuple):
    module: str  # that Python runs
    words: str = ""  # its arguments. A word in braces stands for a path
    engines: tuple[str, ...] = ()  # that are built first, and that the words may name


_ENGINE_OPTIONS = {
    "fp32": CLASSES["fp32"].options,
    "none": CLASSES["none"].options,
    "int8-cache": {"kv_dtype": "int8"},
}
_KEPT = "--engines {engines}"
_QUESTIONS = "--prompts {prompts}"
_TREES = "--tree-size 4 --tree-size 6 --tree-size 8 --tree-size 16 --plot docs/tree-size.svg"
PARTS = {
    "speed": Part("benchmarks.speed", f"{_KEPT} {_QUESTIONS}"),
    "quality": Part("benchmarks.quality", f"{_KEPT} --model {smollm2('360M')}"),
    "large-quality": Part("benchmarks.quality", f"{_KEPT} --model {smollm2('1.7B')} --only int4"),
    "tree-size": Part(
        "redraft",
        f"bench {{fp32}} {_QUESTIONS} --every 8 --against {{none}} {_TREES}",
        engines=("fp32", "none"),
    ),
    "sampled": Part(
        "redraft",
        f"bench {{fp32}} {_QUESTIONS} --every 4 --temperature 0.7 --top-p 0.9",
        engines=("fp32",),
    ),
    "profile": Part("redraft", "profile {fp32} --context 256 --tree-size 4", engines=("fp32",)),
    "long-profile": Part(
        "redraft", "profile {fp32} --context 1500 --tree-size 4", engines=("fp32",)
    ),
    "int8-cache": Part(
        "redraft", "profile {int8-cache} --context 1500 --tree-size 4", engines=("int8-cache",)
    ),
    "constrained": Part("benchmarks.constrained", _KEPT),
    "scheduling": Part("benchmarks.scheduling", _KEPT),
    "experts": Part("benchmarks.experts"),
    "host-time": Part("benchmarks.host_time"),
    "start-up": Part("benchmarks.start_up", _KEPT),
    "replicas": Part("benchmarks.replicas", _KEPT),
    "load": Part("benchmarks.load", _KEPT),
    "worst-cases": Part("benchmarks.worst_cases", f"{_KEPT} {_QUESTIONS} --every 2"),
    "memory": Part("benchmarks.memory", f"{MODEL} {{engines}}/memory"),
    "large-memory": Part("benchmarks.memory", f"{smollm2('1.7B')} {{engines}}/large-memory"),
}


def command_for(part, arguments):
    paths = {"engines": arguments.engines, "prompts": arguments.prompts}
    where = Namespace(model=MODEL, engines=arguments.engines)
    for name in part.engines:
        paths[name] = built(where, name, **_ENGINE_OPTIONS[name])
    words = [word.format_map(paths) for word in part.words.split()]
    return [sys.executable, "-m", part.module, *words]


def output_of(name, arguments):
    """What the part printed, now or in an earlier run, or None if it failed."""
    saved = results_folder(arguments) / f"{name}.txt"
    if not saved.exists():
        command = command_for(PARTS[name], arguments)
        process = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if process.returncode:
            print(process.stdout)
            return None
        saved.write_text(process.stdout)
    return saved.read_text()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True, help="MT-Bench's questions.")
    parser.add_argument("--engines", type=Path, default=ENGINES, help="They are kept.")
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    arguments = parser.parse_args()
    failed = []
    for name in arguments.only:
        print(f"## {name}", flush=True)
        output = output_of(name, arguments)
        if output is None:
            failed.append(name)
        else:
            print(output, flush=True)
    if failed:
        raise SystemExit(f"These parts failed, for the reasons above: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
