"""What packed steps, the budget of tokens and reused prefixes do for the time to a first token.

Each figure is a ratio of two times that are taken one after the other, in every round.
"""

import random
import statistics
import time

from benchmarks.common import opened, parser_for
from redraft import SamplingParams
from redraft.cli.common import print_table
from redraft.progress import Reporter
from redraft.runtime.inputs.prompts import make_request

ROUNDS = 5
WORDS = ["river", "stone", "light", "paper", "green", "music", "winter", "house"]  # a token each
FIRST_TOKEN = SamplingParams(max_tokens=1)


def send(core, prompt, params=FIRST_TOKEN):
    return core.add(make_request(prompt, params, core.manifest, core.tokenizer))


def finish(core):
    while core.stats().busy:
        core.step()


def random_tokens(core, rng, count):
    return rng.choices(range(core.manifest.vocab_size), k=count)


def many_short_prompts(core, rng):
    def seconds(prompts, length):
        started = time.perf_counter()
        for _ in range(prompts):
            send(core, random_tokens(core, rng, length))
        finish(core)
        return time.perf_counter() - started

    return seconds(16, 4), seconds(1, 64)


def short_after_long(core, rng):
    long = send(core, random_tokens(core, rng, 1800))
    core.step()
    short = send(core, [{"role": "user", "content": "hi"}])
    finish(core)
    return [stream.completion().stats.time_to_first_token for stream in (short, long)]


def second_turn(core, rng):
    chat = [{"role": "user", "content": " ".join(rng.choices(WORDS, k=970))}]
    first = send(core, chat, SamplingParams(max_tokens=16))
    finish(core)
    chat.append({"role": "assistant", "content": first.completion().text})
    chat.append({"role": "user", "content": "Which of those words comes up most often?"})
    second = send(core, chat)
    finish(core)
    return [stream.completion().stats.time_to_first_token for stream in (second, first)]


CASES = {
    "16 prompts of 4 tokens, against one of 64": many_short_prompts,
    "A short request, against a prompt of 1,800 tokens sent just before it": short_after_long,
    "A chat's second turn after 1,000 tokens, against its first": second_turn,
}


def main():
    core = opened(parser_for(__doc__).parse_args(), "fp32")
    rng = random.Random(0)
    many_short_prompts(core, rng)  # a warm-up
    rows = [("", "ms", "Against, ms", "Ratio")]
    with Reporter().task("Timing", ROUNDS * len(CASES)) as advance:
        for name, case in CASES.items():
            pairs = []
            for _ in range(ROUNDS):
                pairs.append(case(core, rng))
                advance(1)
            times = [f"{1000 * statistics.median(each):.0f}" for each in zip(*pairs, strict=True)]
            ratio = statistics.median(seconds / baseline for seconds, baseline in pairs)
            rows.append((name, *times, f"{ratio:.2f}"))
    print_table("Time to the first token", rows)


if __name__ == "__main__":
    main()
