"""What the sampler costs a greedy request, and what sharing the noise gains a sampled one.

Each is measured against an engine that is built with that part cut out of the step.
"""

import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from unittest import mock

import redraft
from benchmarks.common import cases_for, opened, parser_for
from redraft.builder.onnx import trace_cache
from redraft.cli.bench import print_results
from redraft.format.tensors import MAX_LOGPROBS
from redraft.progress import Reporter
from redraft.step.sampling import PathLogprobs, draft_noise
from redraft.tools.bench import timed
from redraft.tools.race import race

NODES = 8


def no_logprobs(logits, path, tokens, rows):
    shape = (*path.shape, MAX_LOGPROBS)
    return PathLogprobs(
        logits.new_zeros(path.shape), logits.new_zeros(shape), path.new_zeros(shape)
    )


CUTS = {
    "fp32": {},
    "no sampler": {
        "pick_tokens": lambda logits, *_: logits.argmax(-1),
        "report_logprobs": no_logprobs,
        "draft_noise": lambda at, vocabulary, _: at.new_zeros(*at.shape, len(vocabulary)).float(),
    },
    "no shared noise": {"draft_noise": lambda *arguments: draft_noise(*arguments) * 0},
}


def build_without(arguments, engine, parts):
    with ExitStack() as patches:
        # The trace cache cannot see these patches, so each engine is traced into an empty one.
        scratch = Path(patches.enter_context(tempfile.TemporaryDirectory()))
        patches.enter_context(mock.patch.object(trace_cache, "cache_folder", lambda: scratch))
        for name, stand_in in parts.items():
            patches.enter_context(mock.patch(f"redraft.step.step.{name}", stand_in))
        return closing(opened(arguments, engine))


def main():
    arguments = parser_for(__doc__).parse_args()
    with ExitStack() as stack:
        whole, no_sampler, unshared = (
            stack.enter_context(build_without(arguments, name, parts))
            for name, parts in CUTS.items()
        )
        cases = cases_for(arguments, whole)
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
