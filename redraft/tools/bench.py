"""`redraft bench`: an engine against plain decoding and its peers."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch

from redraft.checkpoints.checkpoint import Checkpoint
from redraft.checkpoints.hub import locate
from redraft.errors import OptionError
from redraft.progress import Reporter
from redraft.runtime.core import EngineCore
from redraft.runtime.params import SamplingParams, is_sampled
from redraft.tools.bandwidth import measure_bandwidth, step_bytes
from redraft.tools.driving import complete
from redraft.tools.plot import check_plottable, plot_speeds
from redraft.tools.prompts import load_cases
from redraft.tools.race import Contender, RaceResults, Timing, race, ratio_of
from redraft.tools.reference import TransformersReference, find_checkpoint

PLAIN = "plain decoding"
DEFAULT = "default"
TRANSFORMERS = "transformers"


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
    plot: Path | None = None,
) -> RaceResults:
    """Time the engine with no speculation, with its defaults, and with each of `tree_sizes`.

    The engines in `against` are timed too, and so is transformers if it is asked for.
    """
    if model is not None and not transformers:
        raise OptionError("--model is read only with --transformers. Add that, or drop it.")
    if plot is not None:
        check_plottable(plot)
    with ExitStack() as stack:
        core = stack.enter_context(closing(EngineCore.open(folder)))
        cases = load_cases(prompts, core.manifest, core.tokenizer)[::every]
        if plot is not None and not tree_sizes:
            tree_sizes = [2**n for n in range(1, core.manifest.max_nodes.bit_length())]
        fixed_trees = {f"{size} nodes": size for size in tree_sizes}

        contenders = {PLAIN: timed(core, tree_size=1), DEFAULT: timed(core, tree_size=None)}
        for name, size in fixed_trees.items():
            contenders[name] = timed(core, size)
        for other_folder in against:
            other_core = stack.enter_context(closing(EngineCore.open(other_folder)))
            contenders[f"engine {other_folder}"] = timed(other_core, tree_size=None)
        if transformers:
            contenders |= _transformers_contenders(core, model)
        results = race(contenders, cases, params, reporter, measure_bandwidth(core.device))
    if plot is not None:
        plot_speeds(results, {PLAIN: 1, **fixed_trees}, plot)
    return results


def timed(core: EngineCore, tree_size: int | None) -> Contender:
    """A contender that runs `core`. With no `tree_size`, the engine chooses one at each step.

    It recycles only its own tokens, and none from its first call, which is the race's warm-up.
    Otherwise it would recall each answer from another contender.
    """
    salts = own_salts()

    def run(prompt: list[int], params: SamplingParams) -> Timing:
        core.reset_prefix_cache()  # Otherwise only the first contender would prefill the prompt.
        engine_seconds_before = core.stats().decode_seconds
        completion = complete(core, prompt, replace(params, tree_size=tree_size), next(salts))
        stats = completion.stats
        mean_context = len(prompt) + stats.completion_tokens // 2
        return Timing(
            tokens=completion.token_ids,
            steps=stats.steps,
            first_token_seconds=stats.time_to_first_token,
            decode_seconds=ratio_of(stats.completion_tokens - 1, stats.tokens_per_second),
            engine_seconds=core.stats().decode_seconds - engine_seconds_before,
            bytes_read=stats.steps * step_bytes(core.manifest, mean_context),
        )

    return run


def own_salts() -> Iterator[bytes]:
    """A cache salt for a contender's warm-up, and then another for all of its later calls."""
    return chain([uuid4().bytes], repeat(uuid4().bytes))


def _transformers_contenders(core: EngineCore, model: str | None) -> dict[str, Contender]:
    """transformers' `generate`, and its assisted generation if the engine has a draft model."""
    manifest = core.manifest
    dtype = getattr(torch, manifest.step["dtype"])
    target = TransformersReference(find_checkpoint(manifest, model), manifest, dtype, core.device)
    contenders = {TRANSFORMERS: _timed_generate(target)}
    # transformers cannot roll back the recurrent states of a hybrid model.
    if manifest.draft_model and not manifest.is_hybrid:
        draft_checkpoint = Checkpoint(locate(manifest.recipe.drafter))
        draft = TransformersReference(draft_checkpoint, manifest, dtype, core.device)
        assisted = _timed_generate(target, assistant_model=draft.model)
        contenders[f"{TRANSFORMERS}, assisted"] = assisted
    return contenders


def _timed_generate(reference: TransformersReference, **options: Any) -> Contender:
    """A contender that calls transformers' `generate` with `options`."""

    def run(prompt: list[int], params: SamplingParams) -> Timing:
        assert params.max_tokens is not None
        sampling = {}
        if is_sampled(params):
            sampling = {
                "do_sample": True,
                "temperature": params.temperature,
                "top_p": params.top_p,
                "top_k": 0,
            }
        generation = reference.generate(prompt, params.max_tokens, **sampling, **options)
        first_step = generation.steps[0]
        last_step = generation.steps[-1]
        # An assisted first step may bring several tokens, so the pace is taken after it.
        seconds_per_token = ratio_of(
            last_step.time - first_step.time, len(generation.tokens) - first_step.token_count
        )
        return Timing(
            tokens=generation.tokens,
            steps=len(generation.steps) - 1,
            first_token_seconds=first_step.time - generation.started_at,
            decode_seconds=seconds_per_token * (len(generation.tokens) - 1),
        )

    return run
