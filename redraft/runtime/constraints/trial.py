"""The child process of grammars.py: it tries a grammar where a crash or a hang harms nobody.

It reads a job on standard input, and prints why the grammar cannot be used, or else the grammar as
llguidance takes it. It imports nothing of redraft's, so that it starts quickly.
"""

import json
import os
import random
import resource
import sys
import threading
from typing import Any

import llguidance

_STACK_BYTES = 2 << 20  # a quarter of a thread's, so what passes here has room to spare there
_WALK_BYTES = 32  # that are written at random, since some faults show only on the way


def try_grammar(job: dict[str, Any]) -> dict[str, str]:
    """Compile the grammar, and write a few bytes under it, to see whether llguidance survives."""
    grammar = llguidance.grammar_from(job["format"], job["text"])
    limits = llguidance.LLParserLimits(**job["limits"])
    tokenizer = llguidance.LLTokenizer("byte")
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    rng = random.Random(0)
    for _ in range(_WALK_BYTES):
        if len(matcher.compute_ff_bytes()) > job["longest_forced"] or matcher.is_stopped():
            break
        biases = matcher.compute_logit_bias()[:255]  # the byte 0xFF marks a special token
        allowed = [byte for byte, bias in enumerate(biases) if bias]
        if not allowed:
            break
        matcher.consume_tokens([rng.choice(allowed)])
    return {"grammar": grammar}


def main() -> None:
    job = json.load(sys.stdin)
    os.nice(10)
    resource.setrlimit(resource.RLIMIT_DATA, (job["memory"], job["memory"]))
    resource.setrlimit(resource.RLIMIT_CPU, (job["seconds"], job["seconds"] + 1))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def report() -> None:
        try:
            outcome = try_grammar(job)
        except (ValueError, RecursionError) as cause:
            outcome = {"fault": str(cause)}
        print(json.dumps(outcome))

    # It runs in a thread, since that is how Python lets a stack's size be chosen.
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=report).start()


if __name__ == "__main__":
    main()
