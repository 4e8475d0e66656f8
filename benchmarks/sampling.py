"""What the sampler costs a greedy request, and what sharing the noise gains a sampled one.

Each is measured against an engine that is built with that part cut out of the step.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import redraft
from redraft.cli.bench import print_results
from redraft.models.sampling import Logprobs, draft_noise
from redraft.progress import Reporter
from redraft.runtime.engine import internals
from redraft.tensors import MAX_LOGPROBS
from redraft.tools.bench import race, timed
from redraft.tools.prompts import load_cases

NODES = 8


def no_logprobs(logits, path, tokens, rows):
    shape = (*path.shape, MAX_LOGPROBS)
    return Logprobs(logits.new_zeros(path.shape), logits.new_zeros(shape), path.new_zeros(shape))


CUTS = {
    "whole": {},
    "no sampler": {
        "pick_tokens": lambda logits, *_: logits.argmax(-1),
        "report_logprobs": no_logprobs,
        "draft_noise": lambda at, vocabulary, _: at.new_zeros(*at.shape, len(vocabulary)).float(),
    },
    "no shared noise": {"draft_noise": lambda *arguments: draft_noise(*arguments) * 0},
}


def build_without(parts, model, out):
    with ExitStack() as patches:
        for name, stand_in in parts.items():
            patches.enter_context(mock.patch(f"redraft.models.step.{name}", stand_in))
        return redraft.Engine(redraft.build(model, out, quiet=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=128)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        with Reporter().task("Building three engines"):
            whole, no_sampler, unshared = (
                build_without(parts, arguments.model, Path(scratch, name))
                for name, parts in CUTS.items()
            )
        parts = internals(whole)
        cases = load_cases(arguments.prompts, parts.manifest, parts.tokenizer)[:: arguments.every]
        for temperature, baseline, name in (
            (0.0, no_sampler, "no sampler"),
            (0.7, unshared, "no shared noise"),
            (1.0, unshared, "no shared noise"),
        ):
            print(f"Temperature {temperature}, {NODES} nodes")
            params = redraft.SamplingParams(
                max_tokens=arguments.max_tokens, temperature=temperature
            )
            contenders = {name: timed(baseline, NODES), "whole step": timed(whole, NODES)}
            print_results(race(contenders, cases, params, Reporter()))


if __name__ == "__main__":
    main()
