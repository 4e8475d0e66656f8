"""Checking an engine's text against transformers and against its own plain decoding."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from redraft.format.manifest import Manifest
from redraft.models.spec import from_json
from redraft.progress import Reporter
from redraft.runtime.core import EngineCore
from redraft.runtime.params import SamplingParams
from redraft.runtime.worker.sampling.noise import gumbel_noise
from redraft.tools.acceptance import Acceptance, measure_acceptance
from redraft.tools.driving import complete, score
from redraft.tools.prompts import load_cases
from redraft.tools.reference import Reference, find_checkpoint

_TEMPERATURE = 0.8
# The gap that rounding can close, as a share of the largest logit: four units in the last place,
# and more in fp32, where the order of the sums matters more than the format.
_ROUNDING = {"fp32": 1e-4, "fp16": 4 * 2.0**-10, "bf16": 4 * 2.0**-7}
_INT8_ACTIVATIONS = 4 * 2.0**-7  # of an int8 cache, and in ONNX Runtime's quantized kernels
# TensorRT's fp8 kernels round their inputs too. SmolLM2-135M's gaps between logits reached 3.5%
# and its layers' errors 24%, so the limits are one unit in the last place, and four.
_FP8_LOGITS, _FP8_LAYERS = 2.0**-3, 4 * 2.0**-3

AGAINST_TRANSFORMERS = "greedy text against transformers"
AGAINST_PLAIN = "greedy text against plain decoding"
SAMPLED = "sampled text against plain decoding"


@dataclass(frozen=True)
class Difference:
    check: str
    prompt: int
    position: int  # among the new tokens
    token: int
    expected: int
    texts: tuple[str, str]  # of those two
    gap: float  # between their logits, with the draw's noise when sampling
    tolerance: float

    @property
    def is_fault(self) -> bool:
        return not self.gap <= self.tolerance


@dataclass(frozen=True)
class Report:
    compared: dict[str, int]  # tokens, by check
    differences: list[Difference]
    kl_divergence: float  # mean, in nats, from the checkpoint in fp32 to the engine
    top1_agreement: float
    acceptance: Acceptance | None  # unless nothing was drafted

    @property
    def passed(self) -> bool:
        return not any(difference.is_fault for difference in self.differences)


class _Texts(NamedTuple):
    prompt: list[int]
    greedy: list[int]
    plain: list[int]
    sampled: list[int]
    sampled_plain: list[int]
    logits: Tensor  # the engine's, along `greedy`


def verify_engine(
    folder: Path, prompts: Path | None, max_tokens: int, model: str | None, reporter: Reporter
) -> Report:
    params = SamplingParams(max_tokens=max_tokens)
    with closing(EngineCore.open(folder)) as core:
        manifest, tokenizer = core.manifest, core.tokenizer
        cases = load_cases(prompts, manifest, tokenizer)
        checkpoint = find_checkpoint(manifest, model)
        runs = []
        with reporter.task("Running the engine", len(cases)) as advance:
            for seed, case in enumerate(cases):
                runs.append(_generate(core, case.tokens, params, seed))
                advance(1)
            acceptance = measure_acceptance(core, [case.tokens for case in cases], params)

    with reporter.task("Running transformers"):
        reference = Reference(checkpoint, manifest, torch.float32, torch.device("cpu"))
        expected = [reference.logits(run.prompt, run.greedy) for run in runs]
        divergence, agreement = _divergence(
            torch.cat(expected), torch.cat([r.logits for r in runs])
        )
        if manifest.recipe.quantize:
            reference.round_weights()
            expected = [reference.logits(run.prompt, run.greedy) for run in runs]

        found = []
        for index, (run, logits) in enumerate(zip(runs, expected, strict=True)):
            for check, position, pair, scores in _contests(run, logits, reference, seed=index):
                first, second = (tokenizer.spell(token) if tokenizer else "" for token in pair)
                gap = float((scores[pair[1]] - scores[pair[0]]).abs())
                tolerance = rounding_limit(manifest) * float(scores.abs().max())
                found.append(
                    Difference(check, index, position, *pair, (first, second), gap, tolerance)
                )

    compared = {
        AGAINST_TRANSFORMERS: sum(len(run.greedy) for run in runs),
        AGAINST_PLAIN: sum(_shared(run.greedy, run.plain) for run in runs),
        SAMPLED: sum(_shared(run.sampled, run.sampled_plain) for run in runs),
    }
    return Report(compared, found, divergence, agreement, acceptance)


def _generate(core: EngineCore, prompt: list[int], params: SamplingParams, seed: int) -> _Texts:
    sampling = replace(params, temperature=_TEMPERATURE, seed=seed)
    greedy, plain, sampled, sampled_plain = (
        complete(core, prompt, replace(settings, tree_size=size)).token_ids
        for settings in (params, sampling)
        for size in (core.manifest.max_nodes, 1)
    )
    logits = score(core, prompt + greedy[:-1]).logits[len(prompt) - 1 :]
    return _Texts(prompt, greedy, plain, sampled, sampled_plain, logits)


def _contests(
    run: _Texts, logits: Tensor, reference: Reference, seed: int
) -> list[tuple[str, int, tuple[int, int], Tensor]]:
    """Each place where two tokens were picked, with the scores that should have decided."""
    # transformers is fed the engine's text, so the check goes on past a difference.
    pairs = enumerate(zip(run.greedy, logits.argmax(-1).tolist(), strict=True))
    contests = [(AGAINST_TRANSFORMERS, i, (a, b), logits[i]) for i, (a, b) in pairs if a != b]
    if (at := _first_difference(run.greedy, run.plain)) is not None:
        contests.append((AGAINST_PLAIN, at, (run.greedy[at], run.plain[at]), logits[at]))
    if (at := _first_difference(run.sampled, run.sampled_plain)) is not None:
        scores = reference.logits(run.prompt, run.sampled[: at + 1])[at]
        noise = gumbel_noise([(seed, len(run.prompt) + at)], len(scores), scores.device)[0]
        pair = (run.sampled[at], run.sampled_plain[at])
        contests.append((SAMPLED, at, pair, scores + _TEMPERATURE * noise))
    return contests


def _first_difference(ours: Sequence[int], theirs: Sequence[int]) -> int | None:
    return next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)


def _shared(ours: Sequence[int], theirs: Sequence[int]) -> int:
    """How many tokens can be compared: after a difference, the two texts have different pasts."""
    at = _first_difference(ours, theirs)
    return len(ours) if at is None else at + 1


def rounding_limit(manifest: Manifest, *, of_layers: bool = False) -> float:
    recipe, step = manifest.recipe, from_json(manifest.step)
    if step.has_fp8_kernels and recipe.backend == "tensorrt":
        return _FP8_LAYERS if of_layers else _FP8_LOGITS
    rounds_inputs = recipe.kv_dtype or (step.precisions and recipe.backend == "onnxruntime")
    return max(_ROUNDING[str(recipe.dtype)], _INT8_ACTIVATIONS if rounds_inputs else 0)


def _divergence(expected: Tensor, found: Tensor) -> tuple[float, float]:
    p, q = expected.double().log_softmax(-1), found.double().log_softmax(-1)
    agreement = (expected.argmax(-1) == found.argmax(-1)).float().mean()
    return float((p.exp() * (p - q)).sum(-1).mean()), float(agreement)
