"""Tokens a second, prompts' time included, against an earlier commit's, in one interleaved run.

Each tree builds its own engine and runs in a process of its own. They take turns at every prompt.
"""

import argparse
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each case's tree size, and how many prompts run together.
CASES = {"plain decoding": (1, 1), "default": (None, 1), "default, 8 at once": (None, 8)}


def serve_measurements(folder):
    import redraft

    engine = redraft.Engine(redraft.build(MODEL, folder, quiet=True))
    for line in sys.stdin:
        texts, tree_size, tokens = json.loads(line)
        # Each prompt has a new salt, so that none finds its text cached from an earlier turn.
        prompts = [
            {"messages": [{"role": "user", "content": text}], "cache_salt": secrets.token_hex()}
            for text in texts
        ]
        started = time.perf_counter()
        params = redraft.SamplingParams(max_tokens=tokens, tree_size=tree_size)
        stats = [done.stats for done in engine.generate(prompts, params, quiet=True)]
        seconds = time.perf_counter() - started
        print(json.dumps([sum(s.completion_tokens for s in stats), seconds]), flush=True)


def start(tree, folder):
    command = [sys.executable, __file__, "--child", folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(tree)}, **pipes)


def measure(child, *job):
    print(json.dumps(job), file=child.stdin, flush=True)
    return json.loads(child.stdout.readline())


def main(commit, prompts, every):
    from redraft.format.prompt_files import read_prompts

    texts = [prompt.messages[-1]["content"] for prompt in read_prompts(prompts)][::every]
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        print("Building both engines ...", file=sys.stderr)
        with start(scratch, f"{scratch}/then") as then, start(ROOT, f"{scratch}/now") as now:
            for child in (then, now):
                measure(child, texts[:1], None, 16)
            for name, (tree_size, batch) in CASES.items():
                tokens, seconds = Counter(), Counter()
                for turn, first in enumerate(range(0, len(texts) - batch + 1, -(-batch // 2))):
                    for child in (then, now)[:: -1 if turn % 2 else 1]:
                        written, taken = measure(
                            child, texts[first : first + batch], tree_size, 128
                        )
                        tokens[child] += written
                        seconds[child] += taken
                old, new = (tokens[child] / seconds[child] for child in (then, now))
                print(f"{name}: {old:.1f} tokens/s then, {new:.1f} now, ratio {new / old:.3f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        sys.exit(serve_measurements(sys.argv[2]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--every", type=int, default=1, help="Take every n-th prompt.")
    main(**vars(parser.parse_args()))
