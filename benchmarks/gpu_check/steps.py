"""Timing single decode steps of the runtime's own core."""

import statistics
import time
from typing import NamedTuple

from redraft import SamplingParams
from redraft.runtime.request import Request
from tests.support import tiny

WARM_UP, TIMED = 8, 16


class StepTime(NamedTuple):
    ms: float
    host_share: float


def graphs_of(core):
    return core._worker.runners[0].executor.graphs


def start(core, context, batch=1, **settings):
    """Prefill `batch` requests. Any that is ready decodes while the later ones are prefilled."""
    core.reset_prefix_cache()
    params = SamplingParams(ignore_eos=True, **settings)
    prompts = tiny.random_prompts([context] * batch)
    streams = [core.add(Request(prompt, params)) for prompt in prompts]
    while not all(stream.done or stream.chunk_count for stream in streams):
        core.step()
    return streams


def time_steps(core, context, batch=1, **settings):
    streams = start(core, context, batch, **settings)
    if (graphs := graphs_of(core)) is not None:
        core._worker.device.synchronize()
        graphs.clear()  # or a step would borrow another contender's, and be padded to it
    times = []
    while not any(stream.done for stream in streams) and len(times) < WARM_UP + TIMED:
        inside, started = core.stats().decode_seconds, time.perf_counter()
        core.step()
        seconds = time.perf_counter() - started
        times.append(StepTime(1000 * seconds, 1 - (core.stats().decode_seconds - inside) / seconds))
    assert len(times) == WARM_UP + TIMED, [stream.error for stream in streams]
    for stream in streams:
        core.abort(stream)
    return median_of(times[WARM_UP:])


def time_prompt(core, length):
    started = time.perf_counter()
    (stream,) = start(core, length, max_tokens=1)
    assert stream.chunk_count, stream.error
    return StepTime(1000 * (time.perf_counter() - started), 0.0)


def median_of(times):
    return StepTime(*map(statistics.median, zip(*times, strict=True)))


def interleaved(contenders, rounds=3):
    """Each contender is a function that returns a StepTime."""
    found = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    return {name: median_of([each[name] for each in found]) for name in contenders}
