"""Timing several ways to generate on the same prompts, interleaved to cancel drift."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from redraft.progress import Reporter
from redraft.runtime.params import SamplingParams
from redraft.tools.prompts import PromptCase

_WARM_UP_TOKENS = 16


class Timing(NamedTuple):
    """One contender's answer to one prompt."""

    tokens: list[int]
    steps: int  # after the first token
    first_token_seconds: float
    decode_seconds: float  # for the tokens after the first
    # Only redraft's engines report these two.
    engine_seconds: float = 0.0  # the part of decode_seconds that passed in engine calls
    bytes_read: int = 0  # of the model's weights and cache, by those steps


# A way to generate: it answers a prompt, and says how long that took.
Contender = Callable[[list[int], SamplingParams], Timing]


@dataclass(frozen=True)
class ContenderFigures:
    """One contender's figures over all the prompts."""

    tokens_per_second: float
    speedup: float  # over the baseline
    speedup_range: tuple[float, float]  # the slowest and the fastest prompt's
    speedup_by_category: dict[str, float]
    speedup_range_by_category: dict[str, tuple[float, float]]
    tokens_per_step: float
    time_to_first_token: float  # the median, in seconds
    same_text: int  # the prompts on which it wrote what the baseline did
    host_share: float | None  # the share of the decoding time that passed outside engine calls
    bandwidth_share: float | None  # the share of the memory's bandwidth that decoding used


@dataclass(frozen=True)
class RaceResults:
    prompts: int
    tokens: int  # that the baseline wrote
    bandwidth: float  # of the memory, in bytes a second; 0 if it was not measured
    contenders: dict[str, ContenderFigures]


def race(
    contenders: Mapping[str, Contender],
    cases: Sequence[PromptCase],
    params: SamplingParams,
    reporter: Reporter,
    bandwidth: float = 0.0,
) -> RaceResults:
    """Run every contender on each prompt in turn. The first contender is the baseline."""
    names = list(contenders)
    timings: dict[str, list[Timing]] = {name: [] for name in names}
    with reporter.task("Timing", len(names) * len(cases)) as advance:
        for contender in contenders.values():
            contender(cases[0].tokens, replace(params, max_tokens=_WARM_UP_TOKENS))
        for index, case in enumerate(cases):
            first = index % len(names)  # The contenders take turns to go first.
            for name in names[first:] + names[:first]:
                timings[name].append(contenders[name](case.tokens, replace(params, seed=index)))
                advance(1)
    baseline = timings[names[0]]
    return RaceResults(
        prompts=len(cases),
        tokens=sum(len(timing.tokens) for timing in baseline),
        bandwidth=bandwidth,
        contenders={name: _summarize(timings[name], baseline, cases, bandwidth) for name in names},
    )


def _summarize(
    timings: list[Timing], baseline: list[Timing], cases: Sequence[PromptCase], bandwidth: float
) -> ContenderFigures:
    """Add up one contender's timings. `timings` and `baseline` have an entry for each case."""

    def speedup(indexes: Sequence[int]) -> float:
        speed = _tokens_per_second([timings[index] for index in indexes])
        baseline_speed = _tokens_per_second([baseline[index] for index in indexes])
        return ratio_of(speed, baseline_speed)

    def speedup_range(indexes: Sequence[int]) -> tuple[float, float]:
        by_prompt = [speedup([index]) for index in indexes]
        measured = [ratio for ratio in by_prompt if ratio]
        return min(measured, default=0.0), max(measured, default=0.0)

    all_indexes = range(len(cases))
    by_category: dict[str, list[int]] = {}
    for index, case in enumerate(cases):
        by_category.setdefault(case.category, []).append(index)

    steps = sum(timing.steps for timing in timings)
    decode_seconds = sum(timing.decode_seconds for timing in timings)
    engine_seconds = sum(timing.engine_seconds for timing in timings)
    bytes_read = sum(timing.bytes_read for timing in timings)
    pairs = zip(timings, baseline, strict=True)
    same_text = sum(1 for timing, base in pairs if timing.tokens == base.tokens)
    return ContenderFigures(
        tokens_per_second=_tokens_per_second(timings),
        speedup=speedup(all_indexes),
        speedup_range=speedup_range(all_indexes),
        speedup_by_category={name: speedup(indexes) for name, indexes in by_category.items()},
        speedup_range_by_category={
            name: speedup_range(indexes) for name, indexes in by_category.items()
        },
        tokens_per_step=ratio_of(_decoded_tokens(timings), steps),
        time_to_first_token=statistics.median(timing.first_token_seconds for timing in timings),
        same_text=same_text,
        host_share=1 - engine_seconds / decode_seconds if engine_seconds else None,
        bandwidth_share=ratio_of(bytes_read, decode_seconds * bandwidth) or None,
    )


def _decoded_tokens(timings: Sequence[Timing]) -> int:
    """All the tokens but each answer's first, which comes from the prefill."""
    return sum(len(timing.tokens) - 1 for timing in timings)


def _tokens_per_second(timings: Sequence[Timing]) -> float:
    return ratio_of(_decoded_tokens(timings), sum(timing.decode_seconds for timing in timings))


def ratio_of(numerator: float, denominator: float) -> float:
    """The quotient, or 0 where nothing was measured, as for an answer of one token."""
    return numerator / denominator if denominator else 0.0
