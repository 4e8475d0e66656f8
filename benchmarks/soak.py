"""Send a tiny model's server many mixed requests, to see whether it loses any or leaks memory.

The load is bounded, and goes only to the server that this starts on the loopback address.
"""

import argparse
import random
import resource
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tests.support import engines, tiny
from tests.support.server import NAME, metrics, serving, wait_until

USERS = 12
REPORTS = 5  # lines of progress
SAMPLING = [{"temperature": 0}, {"top_p": 0.9}, {"presence_penalty": 1, "seed": 1}]
CACHE_GIGABYTES = 13 * 8193e-9  # room for 12 blocks, so that requests are preempted too


def send_request(client, number):
    """Send the request with this number. Return how it ended, and how many choices it had."""
    rng = random.Random(number)
    prefix = rng.choice(["", "a shared beginning, "])
    text = prefix + "".join(rng.choices("abc ", k=rng.randint(1, 18)))
    n = rng.choice([1, 1, 2])
    tokens = rng.randint(2, 24)
    is_cancelled = number % 10 == 0
    is_constrained = number % 4 == 1
    is_chat = number % 3 == 0

    fields = {"model": NAME, "n": n, "max_tokens": tokens, **rng.choice(SAMPLING)}
    if is_cancelled or is_constrained:
        fields["max_tokens"] = 60  # so that it is the client or the grammar that ends the text
    if is_constrained:
        fields["extra_body"] = {"structured_outputs": {"regex": f"[a-c]{{{tokens}}}"}}
    else:
        fields["extra_body"] = {"ignore_eos": True}
    if is_chat:
        messages = [{"role": "user", "content": text}]
        create = partial(client.chat.completions.create, messages=messages, **fields)
    else:
        create = partial(client.completions.create, prompt=text, **fields)

    if is_cancelled:
        with create(stream=True) as stream:
            next(stream)
        return "left early", n
    if rng.random() < 0.5:
        usage = create().usage
    else:
        events = list(create(stream=True, stream_options={"include_usage": True}))
        usage = events[-1].usage
    outcome = "answered in full" if usage.completion_tokens == n * tokens else "LOST"
    return outcome, n


def count_preemptions(scheduler, outcomes):
    preempt = scheduler.preempt

    def count_and_preempt(request):
        outcomes["preemptions"] += 1
        return preempt(request)

    scheduler.preempt = count_and_preempt


def resident_megabytes():
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return resident_pages * resource.getpagesize() / 1e6


def main():
    # The openai client warns of each call to /v1/completions, which we serve on purpose.
    warnings.filterwarnings("ignore", "deprecated", DeprecationWarning)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    requests_per_report = parser.parse_args().requests // REPORTS

    outcomes = Counter()
    choices = 0
    with tempfile.TemporaryDirectory() as scratch:
        engine = engines.engine_for(
            tiny.random_model(), Path(scratch), kv_cache="paged", cache_memory=CACHE_GIGABYTES
        )
        core = engines.core_of(engine)
        count_preemptions(core._scheduler, outcomes)
        with serving(engine) as server, ThreadPoolExecutor(USERS) as pool:
            for report in range(REPORTS):
                numbers = range(report * requests_per_report, (report + 1) * requests_per_report)
                for outcome, n in pool.map(partial(send_request, server.client), numbers):
                    outcomes[outcome] += 1
                    choices += n
                print(f"{dict(outcomes)}; client and server hold {resident_megabytes():.0f} MB")
            wait_until(lambda: not core.stats().busy)
            counted = {
                name: int(value)
                for name, value in metrics(server).items()
                if name.startswith("requests_total")
            }
            held_blocks = core._scheduler.kv.store.held

    print(
        f"{choices} choices were asked for. The server counts {counted}, "
        f"and holds {held_blocks} blocks."
    )
    if outcomes["LOST"] or held_blocks or sum(counted.values()) != choices:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
