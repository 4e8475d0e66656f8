"""Where speculation could lose, an untrained drafter and a full batch; and a large max_seq_len."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

import redraft
from benchmarks.common import cases_for, opened, parser_for
from redraft.checkpoints.drafters.provenance import Provenance
from redraft.checkpoints.drafters.redrafter_files import save_drafter
from redraft.cli.bench import print_results
from redraft.models.spec import from_json
from redraft.progress import Reporter
from redraft.runtime.request import Request
from redraft.tools.bench import timed
from redraft.tools.prompts import PromptCase
from redraft.tools.race import Timing, race


def untrained(arguments, like):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        drafter = from_json(like.manifest.step["drafter"]).build()
        save_drafter(drafter, Path(folder), Provenance(), compact=True)
        return opened(arguments, "untrained", drafter=folder)


def timed_batch(core, tree_size, cases):
    """Its "prompt" numbers the cases that run together. Its time includes reading them."""

    def run(numbers, params):
        core.reset_prefix_cache()
        started, params = time.perf_counter(), replace(params, tree_size=tree_size, ignore_eos=True)
        streams = [core.add(Request(cases[n].tokens, params)) for n in numbers]
        while core.stats().busy:
            core.step()
        results = [stream.completion() for stream in streams]
        tokens = [token for done in results for token in done.token_ids]
        steps = sum(done.stats.steps for done in results)
        return Timing(
            tokens, steps, results[0].stats.time_to_first_token, time.perf_counter() - started
        )

    return run


def main():
    arguments = parser_for(__doc__).parse_args()
    core = opened(arguments, "fp32")
    cases, params = (
        cases_for(arguments, core),
        redraft.SamplingParams(max_tokens=arguments.max_tokens),
    )
    wrong = untrained(arguments, like=core)
    short, long = (opened(arguments, str(n), max_seq_len=n) for n in (512, 8192))
    size = core.manifest.max_batch_size
    batches = [
        PromptCase("all", [(first + n) % len(cases) for n in range(size)])
        for first in range(0, len(cases), size // 2)
    ]
    for contenders, prompts, tokens in (
        (
            {"plain": timed(wrong, 1), "untrained drafter": timed(wrong, None)},
            cases,
            params.max_tokens,
        ),
        (
            {
                f"{size} at once, plain": timed_batch(core, 1, cases),
                "speculating": timed_batch(core, None, cases),
            },
            batches,
            params.max_tokens,
        ),
        ({"max_seq_len 512": timed(short, 1), "8192": timed(long, 1)}, cases, 32),
    ):
        print_results(race(contenders, prompts, replace(params, max_tokens=tokens), Reporter()))


if __name__ == "__main__":
    main()
