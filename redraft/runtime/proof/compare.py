"""Judging what a plan gave in its trial: its logits by the torch step's, and its picks by those."""

from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor

from redraft.errors import NoReferenceError, PlanError, UnprovedError
from redraft.format.manifest import Manifest
from redraft.models.spec import from_json
from redraft.models.weights import Weights
from redraft.runtime.proof.isolation import REMEDY, try_the_plan
from redraft.runtime.proof.trial import (
    SAMPLED,
    SEED,
    Observation,
    blocks_needed,
    prefill,
)
from redraft.runtime.worker.batch import Reset
from redraft.runtime.worker.executors.torch import TorchExecutor, for_one_request
from redraft.runtime.worker.runner import Runner
from redraft.runtime.worker.sampling.noise import gumbel_noise
from redraft.runtime.worker.worker import Worker

# How far apart two logit vectors may lie, as a share of their spread. See docs/building.md.
_ROUNDING = {"float32": 0.05, "float16": 0.05, "bfloat16": 0.25}
# With fp8 a plan rounds the activations too. With experts, rounding may wake another one.
_COARSE_ROUNDING = 0.5
_TOP_P_SLACK, _LOGIT_SLACK = 0.01, 0.002  # within which a plan's cutoffs may fall


def prove(folder: Path, weights: list[Weights]) -> str:
    """Return the GPU's name. `weights` are the whole model's, and then any draft model's.

    The plan's process has ended before torch loads, so the GPU needs room for only one of them.
    """
    manifest = Manifest.read(folder)
    gpu, observations = try_the_plan(folder)
    for observation in observations:
        if observation.pick is not None and observation.pick not in _possible_picks(observation):
            problem = f"On {gpu}, in {observation.part}, the plan's token does not fit its logits."
            raise PlanError(problem, REMEDY)
    _compare(manifest, weights[0], [each for each in observations if not each.draft_model], gpu)
    if manifest.draft_model:
        drafts = [each for each in observations if each.draft_model]
        _compare(manifest.draft_model, weights[1], drafts, gpu)
    return gpu


def _compare(graph: Manifest, weights: Weights, observations: list[Observation], gpu: str) -> None:
    step = from_json(graph.step)
    is_coarse = step.has_fp8_kernels or step.decoder.has_experts
    limit = _COARSE_ROUNDING if is_coarse else _ROUNDING[step.dtype]
    expected = _torch_logits(graph, weights, [each.tokens for each in observations])
    for observation, logits in zip(observations, expected, strict=True):
        if not logits.isfinite().all():
            raise UnprovedError("The torch step's logits are not finite.")
        difference = distance(observation.logits, logits)
        if not difference <= limit:
            raise PlanError(
                f"On {gpu}, in {observation.part}, the plan's logits differ from the torch step's "
                f"by {difference:.2g} of their spread, where rounding explains {limit}.",
                REMEDY,
            )


def distance(found: Tensor, expected: Tensor) -> float:
    """A shift of all the logits changes no probability, so it does not count."""
    return float((found - expected).std() / expected.std())


def _torch_logits(graph: Manifest, weights: Weights, texts: list[list[int]]) -> list[Tensor]:
    """Each text is run as a prompt, so that no tree, batch or moved cache entry is involved."""
    blocks = range(1, 1 + blocks_needed(graph))
    whole = for_one_request(graph, cache_blocks=blocks.stop)
    device = TorchExecutor.open_device(Path())
    try:
        with device.scope():
            on_device = ((name, weight.to(device.torch_device)) for name, weight in weights)
            runners = [Runner(whole, TorchExecutor(whole, Path(), device, on_device, eager=True))]
        with closing(Worker(whole, runners)) as worker:
            logits = []
            for tokens in texts:
                worker.apply(Reset())
                logits.append(prefill(worker, whole, tokens, blocks=blocks)[1])
            return logits
    except Exception as cause:  # of torch, CUDA or Triton, none of which is the plan's fault
        reason = " ".join(str(cause).split())[:300]
        raise NoReferenceError(
            f"The torch step failed ({type(cause).__name__}: {reason})."
        ) from cause


def _possible_picks(observation: Observation) -> list[int]:
    """By the plan's own logits. A tie, or a token at the edge of a cutoff, may go either way."""
    logits = observation.logits
    if not observation.is_sampled:
        return torch.where(logits == logits.max())[0].tolist()
    ordered, tokens = logits.sort(descending=True)
    noise = gumbel_noise([(SEED, len(observation.tokens))], len(logits), logits.device)[0]
    scores = ordered + noise[tokens]
    fewest = _kept(ordered, SAMPLED.top_p - _TOP_P_SLACK, slack=0.0)
    most = _kept(ordered, SAMPLED.top_p + _TOP_P_SLACK, _LOGIT_SLACK)
    return [int(tokens[scores[:count].argmax()]) for count in range(fewest, most + 1)]


def _kept(ordered: Tensor, top_p: float, slack: float) -> int:
    """How many of the likeliest tokens top-k and then top-p leave."""
    top_k = ordered[ordered >= ordered[: SAMPLED.top_k][-1] - slack]
    last = int((top_k.softmax(0).cumsum(0) < top_p).sum())
    return int((top_k >= top_k[last] - slack).sum())
