"""Checking an engine's text against transformers and against its own plain decoding."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.format.manifest import Manifest
from redraft.models.spec import from_json
from redraft.progress import Reporter
from redraft.runtime.core import EngineCore
from redraft.runtime.params import SamplingParams
from redraft.runtime.worker.sampling.noise import gumbel_noise
from redraft.tools.acceptance import Acceptance, measure_acceptance
from redraft.tools.driving import complete, score
from redraft.tools.prompts import load_cases
from redraft.tools.reference import TransformersReference, find_checkpoint, reference_for_checks

_TEMPERATURE = 0.8
# The gap that rounding can close, as a share of the largest logit: four units in the last place,
# and more in fp32, where the order of the sums matters more than the format.
_ROUNDING = {"fp32": 1e-4, "fp16": 4 * 2.0**-10, "bf16": 4 * 2.0**-7}
# An int8 KV cache rounds activations, and so do ONNX Runtime's quantized kernels.
_INT8_ACTIVATIONS = 4 * 2.0**-7
# TensorRT's fp8 kernels round their inputs too. SmolLM2-135M's gaps between logits reached 3.5%
# and its layers' errors 24%, so the limits are one unit in the last place, and four.
_FP8_LOGITS = 2.0**-3
_FP8_LAYERS = 4 * 2.0**-3

AGAINST_TRANSFORMERS = "greedy text against transformers"
AGAINST_PLAIN = "greedy text against plain decoding"
SAMPLED = "sampled text against plain decoding"


@dataclass(frozen=True)
class Difference:
    """A place where the engine picked another token than the one that a check expected."""

    check: str
    prompt: int
    position: int  # among the new tokens
    token: int
    expected: int
    texts: tuple[str, str]  # of those two tokens
    gap: float  # between their logits, with the draw's noise when sampling
    tolerance: float

    @property
    def is_fault(self) -> bool:
        """Whether the gap is too wide to be rounding. A gap that is NaN is a fault too."""
        return not self.gap <= self.tolerance


@dataclass(frozen=True)
class VerifyReport:
    compared: dict[str, int]  # tokens, by check
    differences: list[Difference]
    kl_divergence: float  # mean, in nats, from the checkpoint in fp32 to the engine
    top1_agreement: float
    acceptance: Acceptance | None  # None if nothing was drafted

    @property
    def passed(self) -> bool:
        return not any(difference.is_fault for difference in self.differences)


class _EngineAnswers(NamedTuple):
    """The engine's answers to one prompt, with its largest tree and with plain decoding."""

    prompt: list[int]
    greedy: list[int]
    greedy_plain: list[int]
    sampled: list[int]
    sampled_plain: list[int]
    logits: Tensor  # the engine's, before each token of `greedy`


class _Mismatch(NamedTuple):
    check: str
    position: int
    token: int
    expected: int
    scores: Tensor  # [V], by transformers. Their argmax is the right pick.


def verify_engine(
    folder: Path, prompts: Path | None, max_tokens: int, model: str | None, reporter: Reporter
) -> VerifyReport:
    """Answer the prompts, and judge each difference by the gap between the two tokens' logits."""
    params = SamplingParams(max_tokens=max_tokens)
    with closing(EngineCore.open(folder)) as core:
        manifest = core.manifest
        tokenizer = core.tokenizer
        cases = load_cases(prompts, manifest, tokenizer)
        checkpoint = find_checkpoint(manifest, model)
        runs = []
        with reporter.task("Running the engine", len(cases)) as advance:
            for index, case in enumerate(cases):
                runs.append(_generate(core, case.tokens, params, seed=index))
                advance(1)
            acceptance = measure_acceptance(core, [case.tokens for case in cases], params)

    reference = reference_for_checks(checkpoint, manifest, reporter)
    with reporter.task("Running transformers"):
        reference_logits = [reference.logits(run.prompt, run.greedy) for run in runs]
        kl_divergence, top1_agreement = _divergence_and_agreement(
            expected=torch.cat(reference_logits), actual=torch.cat([run.logits for run in runs])
        )
        # Those two figures include quantization's error. The checks must not count it as a fault.
        if manifest.recipe.quantize:
            reference.round_weights()
            reference_logits = [reference.logits(run.prompt, run.greedy) for run in runs]

        limit = rounding_limit(manifest)
        differences = []
        for index, (run, logits) in enumerate(zip(runs, reference_logits, strict=True)):
            for mismatch in _mismatches(run, logits, reference, seed=index):
                differences.append(_measure(mismatch, index, limit, tokenizer))

    compared = {
        AGAINST_TRANSFORMERS: sum(len(run.greedy) for run in runs),
        AGAINST_PLAIN: sum(_comparable_tokens(run.greedy, run.greedy_plain) for run in runs),
        SAMPLED: sum(_comparable_tokens(run.sampled, run.sampled_plain) for run in runs),
    }
    return VerifyReport(compared, differences, kl_divergence, top1_agreement, acceptance)


def _generate(
    core: EngineCore, prompt: list[int], params: SamplingParams, seed: int
) -> _EngineAnswers:
    def answer(settings: SamplingParams, tree_size: int) -> list[int]:
        return complete(core, prompt, replace(settings, tree_size=tree_size)).token_ids

    sampling = replace(params, temperature=_TEMPERATURE, seed=seed)
    greedy = answer(params, core.manifest.max_nodes)
    return _EngineAnswers(
        prompt=prompt,
        greedy=greedy,
        greedy_plain=answer(params, tree_size=1),
        sampled=answer(sampling, core.manifest.max_nodes),
        sampled_plain=answer(sampling, tree_size=1),
        logits=score(core, prompt + greedy[:-1]).logits[len(prompt) - 1 :],
    )


def _mismatches(
    run: _EngineAnswers, logits: Tensor, reference: TransformersReference, seed: int
) -> list[_Mismatch]:
    """Run the three checks on one prompt. `logits` are transformers', along the greedy answer."""
    mismatches = []
    # transformers is fed the engine's text, so this check goes on past a difference.
    reference_picks = logits.argmax(-1).tolist()
    for position, (token, expected) in enumerate(zip(run.greedy, reference_picks, strict=True)):
        if token != expected:
            mismatches.append(
                _Mismatch(AGAINST_TRANSFORMERS, position, token, expected, logits[position])
            )

    index = _first_difference(run.greedy, run.greedy_plain)
    if index is not None:
        token = run.greedy[index]
        expected = run.greedy_plain[index]
        mismatches.append(_Mismatch(AGAINST_PLAIN, index, token, expected, logits[index]))

    index = _first_difference(run.sampled, run.sampled_plain)
    if index is not None:
        token = run.sampled[index]
        expected = run.sampled_plain[index]
        # A draw is the argmax of the logits plus noise, which the seed and the position fix.
        scores = reference.logits(run.prompt, run.sampled[: index + 1])[index]
        noise = gumbel_noise([(seed, len(run.prompt) + index)], len(scores), scores.device)[0]
        mismatches.append(_Mismatch(SAMPLED, index, token, expected, scores + _TEMPERATURE * noise))
    return mismatches


def _measure(
    mismatch: _Mismatch, prompt_index: int, limit: float, tokenizer: Tokenizer | None
) -> Difference:
    """Work out the gap between a mismatch's two tokens, and the gap that rounding can close."""
    texts = ("", "")
    if tokenizer:
        texts = (tokenizer.decode_token(mismatch.token), tokenizer.decode_token(mismatch.expected))
    scores = mismatch.scores
    return Difference(
        check=mismatch.check,
        prompt=prompt_index,
        position=mismatch.position,
        token=mismatch.token,
        expected=mismatch.expected,
        texts=texts,
        gap=float((scores[mismatch.expected] - scores[mismatch.token]).abs()),
        tolerance=limit * float(scores.abs().max()),
    )


def _first_difference(tokens: Sequence[int], expected: Sequence[int]) -> int | None:
    for index, (token, expected_token) in enumerate(zip(tokens, expected, strict=False)):
        if token != expected_token:
            return index
    return None


def _comparable_tokens(tokens: Sequence[int], expected: Sequence[int]) -> int:
    """How many tokens can be compared: after a difference, the two texts have different pasts."""
    index = _first_difference(tokens, expected)
    return len(tokens) if index is None else index + 1


def rounding_limit(manifest: Manifest, *, of_layers: bool = False) -> float:
    """The error that rounding can explain in this engine, as a share of the largest value.

    It is for the logits, or with `of_layers` for one layer's output.
    """
    recipe = manifest.recipe
    step = from_json(manifest.step)
    if step.has_fp8_kernels and manifest.backend.rounds_inputs_to_fp8:
        return _FP8_LAYERS if of_layers else _FP8_LOGITS
    rounds_inputs = recipe.kv_dtype or (step.precisions and manifest.backend.rounds_inputs_to_int8)
    return max(_ROUNDING[str(recipe.dtype)], _INT8_ACTIVATIONS if rounds_inputs else 0)


def _divergence_and_agreement(expected: Tensor, actual: Tensor) -> tuple[float, float]:
    """The mean KL divergence of two sets of logits, and the share of rows with the same argmax."""
    log_p = expected.double().log_softmax(-1)
    log_q = actual.double().log_softmax(-1)
    divergence = (log_p.exp() * (log_p - log_q)).sum(-1).mean()
    agreement = (expected.argmax(-1) == actual.argmax(-1)).float().mean()
    return float(divergence), float(agreement)
