"""Total tokens/s through the server, for 1 to 8 users.

The load is bounded, and goes only to the servers that this starts on the loopback address.
"""

import secrets
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import NamedTuple

from benchmarks import llama_cpp
from benchmarks.common import built, cases_for, gguf_file, opened, parser_for
from benchmarks.llama_cpp import post, server_process
from redraft.cli.common import print_table
from redraft.progress import Reporter

USER_COUNTS = (1, 2, 4, 8)
PAGED_USER_COUNTS = (1, 8)
MAX_USERS = max(USER_COUNTS)


class Run(NamedTuple):
    """One cell of the table."""

    name: str
    users: int
    url: str
    fields: dict  # to add to each request


class LoadResult(NamedTuple):
    completion_tokens: int
    seconds: float  # reading the prompts included


def send_prompts(url, prompts, users, fields):
    """Have the server complete every prompt, with `users` requests under way at a time."""

    def complete(prompt):
        # With a new salt, it finds nothing cached from another run.
        body = {"prompt": prompt, "cache_salt": secrets.token_hex(), **fields}
        reply = post(f"{url}/v1/completions", body)
        return reply["usage"]["completion_tokens"]

    started = time.perf_counter()
    with ThreadPoolExecutor(users) as pool:
        tokens = sum(pool.map(complete, prompts))
        return LoadResult(tokens, time.perf_counter() - started)


def full_groups(prompts):
    """Cut the prompts into groups that keep every user busy. Too few for one are repeated."""
    if len(prompts) < MAX_USERS:
        return [(prompts * MAX_USERS)[:MAX_USERS]]
    starts = range(0, len(prompts) - MAX_USERS + 1, MAX_USERS)
    return [prompts[start : start + MAX_USERS] for start in starts]


def throughput(runs, prompts, max_tokens):
    """Return tokens/s by a run's name and users.

    Each group of prompts goes through every run, forwards and backwards in turn, so that a drift
    in the machine's speed favours none.
    """
    fields = {"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True}
    for run in runs:
        warm_up_fields = fields | run.fields | {"max_tokens": 4}
        send_prompts(run.url, [[1, 2, 3]] * MAX_USERS, MAX_USERS, warm_up_fields)

    groups = full_groups(prompts)
    tokens = Counter()
    seconds = Counter()
    with Reporter().task("Timing", len(groups) * len(runs)) as advance:
        for index, group in enumerate(groups):
            ordered_runs = runs if index % 2 == 0 else reversed(runs)
            for run in ordered_runs:
                result = send_prompts(run.url, group, run.users, fields | run.fields)
                tokens[run.name, run.users] += result.completion_tokens
                seconds[run.name, run.users] += result.seconds
                advance(1)
    return {cell: tokens[cell] / seconds[cell] for cell in tokens}


def print_speeds(speeds):
    rows = [("", *map(str, USER_COUNTS))]
    for name in dict.fromkeys(name for name, _ in speeds):
        cells = [
            f"{speeds[name, users]:.1f}" if (name, users) in speeds else "" for users in USER_COUNTS
        ]
        rows.append((name, *cells))
    print_table("Total tokens/s, by users", rows)


def main():
    arguments = parser_for(__doc__).parse_args()
    linear_folder = built(arguments, "fp32")
    paged_folder = built(arguments, "paged", kv_cache="paged")
    with closing(opened(arguments, "fp32")) as core:
        prompts = [case.tokens for case in cases_for(arguments, core)]
        gguf = gguf_file(arguments, core, "F16")

    with ExitStack() as stack:
        serve = (sys.executable, "-m", "redraft", "serve")
        linear_url = stack.enter_context(server_process(*serve, linear_folder))
        paged_url = stack.enter_context(server_process(*serve, paged_folder))
        llama_url, _ = stack.enter_context(llama_cpp.llama_server(gguf, users=MAX_USERS))
        runs = []
        for users in USER_COUNTS:
            runs.append(Run("plain decoding", users, linear_url, {"tree_size": 1}))
            runs.append(Run("default", users, linear_url, {}))
            if users in PAGED_USER_COUNTS:
                runs.append(Run("paged cache", users, paged_url, {}))
        runs.append(Run("llama.cpp F16", MAX_USERS, llama_url, {"cache_prompt": False}))
        speeds = throughput(runs, prompts, arguments.max_tokens)

    print_speeds(speeds)


if __name__ == "__main__":
    main()
