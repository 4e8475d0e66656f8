"""Timing an engine against plain decoding and its peers, interleaved to cancel drift."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from redraft.errors import OptionError
from redraft.progress import Reporter
from redraft.runtime.engine import Engine, internals
from redraft.runtime.params import SamplingParams, is_sampled
from redraft.tools.prompts import Case, load_cases
from redraft.tools.reference import Reference, find_checkpoint

PLAIN, DEFAULT, TRANSFORMERS = "plain decoding", "default", "transformers"
_WARM_UP_TOKENS = 16


class Timing(NamedTuple):
    tokens: list[int]
    steps: int
    first_token_seconds: float
    decode_seconds: float  # for the tokens after the first


Contender = Callable[[list[int], SamplingParams], Timing]


@dataclass(frozen=True)
class Figures:
    tokens_per_second: float
    speedup: float  # over plain decoding
    speedup_range: tuple[float, float]  # the slowest and the fastest prompt's
    speedup_by_category: dict[str, float]
    tokens_per_step: float
    time_to_first_token: float  # the median, in seconds
    same_text: int  # the prompts on which it wrote what plain decoding did


@dataclass(frozen=True)
class Results:
    prompts: int
    tokens: int  # that plain decoding wrote
    contenders: dict[str, Figures]


def bench_engine(
    folder: Path,
    params: SamplingParams,
    reporter: Reporter,
    *,
    prompts: Path | None = None,
    every: int = 1,
    tree_sizes: Sequence[int] = (),
    against: Sequence[Path] = (),
    transformers: bool = False,
    model: str | None = None,
) -> Results:
    if model is not None and not transformers:
        raise OptionError("--model is read only with --transformers. Add that, or drop it.")
    with ExitStack() as stack:
        engine = stack.enter_context(Engine(folder))
        parts = internals(engine)
        cases = load_cases(prompts, parts.manifest, parts.tokenizer)[::every]
        contenders = {PLAIN: timed(engine, 1), DEFAULT: timed(engine, None)}
        contenders |= {f"{size} nodes": timed(engine, size) for size in tree_sizes}
        for other in against:
            contenders[f"engine {other}"] = timed(stack.enter_context(Engine(other)), None)
        if transformers:
            dtype = getattr(torch, parts.manifest.step["dtype"])
            checkpoint = find_checkpoint(parts.manifest, model)
            reference = Reference(checkpoint, parts.manifest, dtype, parts.device)
            contenders[TRANSFORMERS] = _timed_transformers(reference)
        return race(contenders, cases, params, reporter)


def race(
    contenders: Mapping[str, Contender],
    cases: Sequence[Case],
    params: SamplingParams,
    reporter: Reporter,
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
        {name: _figures(timings[name], baseline, cases) for name in names},
    )


def timed(engine: Engine, tree_size: int | None) -> Contender:
    def run(prompt: list[int], params: SamplingParams) -> Timing:
        (done,) = engine.generate([prompt], replace(params, tree_size=tree_size))
        stats = done.stats
        seconds = _ratio(stats.completion_tokens - 1, stats.tokens_per_second)
        return Timing(done.token_ids, stats.steps, stats.time_to_first_token, seconds)

    return run


def _timed_transformers(reference: Reference) -> Contender:
    def run(prompt: list[int], params: SamplingParams) -> Timing:
        sampling = {
            "do_sample": True,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_k": 0,
        }
        assert params.max_tokens is not None
        tokens, times = reference.generate(
            prompt, params.max_tokens, **(sampling if is_sampled(params) else {})
        )
        return Timing(tokens, len(tokens) - 1, times[1] - times[0], times[-1] - times[1])

    return run


def _figures(own: list[Timing], baseline: list[Timing], cases: Sequence[Case]) -> Figures:
    def speedup(chosen: Sequence[int]) -> float:
        return _ratio(_speed([own[i] for i in chosen]), _speed([baseline[i] for i in chosen]))

    every = range(len(cases))
    each = [ratio for i in every if (ratio := speedup([i]))] or [0.0]
    categories = dict.fromkeys(case.category for case in cases)
    return Figures(
        tokens_per_second=_speed(own),
        speedup=speedup(every),
        speedup_range=(min(each), max(each)),
        speedup_by_category={
            c: speedup([i for i in every if cases[i].category == c]) for c in categories
        },
        tokens_per_step=_ratio(sum(len(t.tokens) - 1 for t in own), sum(t.steps for t in own)),
        time_to_first_token=statistics.median(timing.first_token_seconds for timing in own),
        same_text=sum(a.tokens == b.tokens for a, b in zip(own, baseline, strict=True)),
    )


def _speed(timings: Sequence[Timing]) -> float:
    return _ratio(sum(len(t.tokens) - 1 for t in timings), sum(t.decode_seconds for t in timings))


def _ratio(amount: float, per: float) -> float:
    """0 where nothing was measured, as for an answer of one token."""
    return amount / per if per else 0.0
