"""Two replicas against one, with a core for each, under users who hold conversations.

The load is bounded, and goes only to the servers that this starts on the loopback address.
"""

import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import built, parser_for
from redraft.builder.resolve import BLOCK_SIZE
from tests.support.replicas import replicated
from tests.support.server import NAME

USERS = 24  # enough to keep two replicas' batches of 8 full, however the router divides them
CONVERSATIONS = 72  # in each round
ROUNDS = 2
TOPICS = ("tides", "bread", "chess", "vaccines", "bridges", "violins", "deserts", "inflation")
FOLLOW_UPS = ("Give me an example.", "Why does that matter?")


class ConversationResult(NamedTuple):
    completion_tokens: int
    cache_hits: list[bool]  # for each follow-up, whether the prompt before it was in the cache


def converse(server, max_tokens, student):
    topic = TOPICS[student % len(TOPICS)]
    opening = f"I am student {student}, and have an exam tomorrow. Tell me about {topic}."
    messages = []
    usages = []
    for question in (opening, *FOLLOW_UPS):
        messages.append({"role": "user", "content": question})
        reply = server.client.chat.completions.create(
            model=NAME, messages=messages, max_tokens=max_tokens, temperature=0
        )
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        usages.append(reply.usage)
    # Only whole blocks are cached, so up to a block of the earlier prompt may be missing.
    cache_hits = [
        later.prompt_tokens_details.cached_tokens > earlier.prompt_tokens - BLOCK_SIZE
        for earlier, later in pairwise(usages)
    ]
    return ConversationResult(sum(usage.completion_tokens for usage in usages), cache_hits)


def main():
    parser = parser_for(__doc__)
    parser.set_defaults(max_tokens=48)
    arguments = parser.parse_args()
    folder = built(arguments, "paged", kv_cache="paged")

    # These three are keyed by the number of replicas.
    servers = {}
    total_tokens = Counter()
    total_seconds = Counter()
    cache_hits = []  # with two replicas
    with ExitStack() as stack, ThreadPoolExecutor(USERS) as pool:
        for count in (1, 2):
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            server = replicated(folder, scratch, count, OMP_NUM_THREADS="1")
            servers[count] = stack.enter_context(server)
        for round_index in range(ROUNDS):
            students = range(round_index * CONVERSATIONS, (round_index + 1) * CONVERSATIONS)
            for count, server in servers.items():
                started = time.perf_counter()
                results = list(pool.map(partial(converse, server, arguments.max_tokens), students))
                seconds = time.perf_counter() - started
                tokens = sum(result.completion_tokens for result in results)
                total_tokens[count] += tokens
                total_seconds[count] += seconds
                if count == 2:
                    cache_hits += [hit for result in results for hit in result.cache_hits]
                print(f"{count} of them: {tokens / seconds:.0f} tokens/s", flush=True)

    one = total_tokens[1] / total_seconds[1]
    two = total_tokens[2] / total_seconds[2]
    print(f"Two replicas serve {two:.0f} tokens/s, {two / one:.2f} times one replica's {one:.0f}.")
    print(
        f"{cache_hits.count(True)} of their {len(cache_hits)} follow-up turns "
        "found their prefix cached."
    )


if __name__ == "__main__":
    main()
