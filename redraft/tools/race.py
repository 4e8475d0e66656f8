"""Timing several ways to generate on the same prompts, interleaved to cancel drift."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from redraft.progress import Reporter
from redraft.runtime.params import SamplingParams
from redraft.tools.prompts import Case

_WARM_UP_TOKENS = 16


class Timing(NamedTuple):
    tokens: list[int]
    steps: int
    first_token_seconds: float
    decode_seconds: float  # for the tokens after the first
    # These two are known only of our own engines.
    engine_seconds: float = 0.0  # the part of decode_seconds that passed in engine calls
    bytes_read: int = 0  # of the model's weights and cache, by those steps


Contender = Callable[[list[int], SamplingParams], Timing]


@dataclass(frozen=True)
class Figures:
    tokens_per_second: float
    speedup: float  # over plain decoding
    speedup_range: tuple[float, float]  # the slowest and the fastest prompt's
    speedup_by_category: dict[str, float]
    speedup_range_by_category: dict[str, tuple[float, float]]
    tokens_per_step: float
    time_to_first_token: float  # the median, in seconds
    same_text: int  # the prompts on which it wrote what plain decoding did
    host_share: float | None  # of the decoding time, that passed outside engine calls
    bandwidth_share: float | None


@dataclass(frozen=True)
class Results:
    prompts: int
    tokens: int  # that plain decoding wrote
    bandwidth: float  # of the memory, in bytes a second; 0 if it was not measured
    contenders: dict[str, Figures]


def race(
    contenders: Mapping[str, Contender],
    cases: Sequence[Case],
    params: SamplingParams,
    reporter: Reporter,
    bandwidth: float = 0.0,
) -> Results:
    """Run every contender on each prompt in turn. The first is the baseline."""
    names = list(contenders)
    timings: dict[str, list[Timing]] = {name: [] for name in names}
    with reporter.task("Timing", len(names) * len(cases)) as advance:
        for contender in contenders.values():
            contender(cases[0].tokens, replace(params, max_tokens=_WARM_UP_TOKENS))
        for index, case in enumerate(cases):
            first = index % len(names)
            for name in names[first:] + names[:first]:
                timings[name].append(contenders[name](case.tokens, replace(params, seed=index)))
                advance(1)
    baseline = timings[names[0]]
    return Results(
        len(cases),
        sum(len(timing.tokens) for timing in baseline),
        bandwidth,
        {name: _figures(timings[name], baseline, cases, bandwidth) for name in names},
    )


def _figures(
    own: list[Timing], baseline: list[Timing], cases: Sequence[Case], bandwidth: float
) -> Figures:
    def speedup(chosen: Sequence[int]) -> float:
        return ratio_of(_speed([own[i] for i in chosen]), _speed([baseline[i] for i in chosen]))

    def spread(chosen: Sequence[int]) -> tuple[float, float]:
        each = [ratio for i in chosen if (ratio := speedup([i]))] or [0.0]
        return min(each), max(each)

    every = range(len(cases))
    categories: dict[str, list[int]] = {}
    for index, case in enumerate(cases):
        categories.setdefault(case.category, []).append(index)
    seconds, inside = sum(t.decode_seconds for t in own), sum(t.engine_seconds for t in own)
    return Figures(
        tokens_per_second=_speed(own),
        speedup=speedup(every),
        speedup_range=spread(every),
        speedup_by_category={name: speedup(chosen) for name, chosen in categories.items()},
        speedup_range_by_category={name: spread(chosen) for name, chosen in categories.items()},
        tokens_per_step=ratio_of(sum(len(t.tokens) - 1 for t in own), sum(t.steps for t in own)),
        time_to_first_token=statistics.median(timing.first_token_seconds for timing in own),
        same_text=sum(a.tokens == b.tokens for a, b in zip(own, baseline, strict=True)),
        host_share=1 - inside / seconds if inside else None,
        bandwidth_share=ratio_of(sum(t.bytes_read for t in own), seconds * bandwidth) or None,
    )


def _speed(timings: Sequence[Timing]) -> float:
    return ratio_of(sum(len(t.tokens) - 1 for t in timings), sum(t.decode_seconds for t in timings))


def ratio_of(amount: float, per: float) -> float:
    """0 where nothing was measured, as for an answer of one token."""
    return amount / per if per else 0.0
