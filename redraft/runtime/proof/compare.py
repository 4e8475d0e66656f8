"""Judging a plan's trial: its logits against the torch step's, and its picks against its logits."""

from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor

from redraft.errors import NoReferenceError, PlanError, UnprovedError
from redraft.format.manifest import Manifest
from redraft.models.spec import from_json
from redraft.models.weights import Weights
from redraft.runtime.proof.isolation import REMEDY, try_the_plan
from redraft.runtime.proof.trial import SAMPLED, SEED, Observation, blocks_needed, prefill
from redraft.runtime.worker.batch import Reset
from redraft.runtime.worker.executors.torch import TorchExecutor, for_one_request
from redraft.runtime.worker.runner import Runner
from redraft.runtime.worker.sampling.noise import gumbel_noise
from redraft.runtime.worker.worker import Worker

# How far apart two logit vectors may lie, as a share of their spread. See docs/building.md.
_ROUNDING = {"float32": 0.05, "float16": 0.05, "bfloat16": 0.25}
# With fp8, a plan rounds the activations too. With experts, rounding may choose another expert.
_COARSE_ROUNDING = 0.5
# How far a plan's cutoffs may lie from the exact ones, in probability mass and in logits.
_TOP_P_SLACK = 0.01
_LOGIT_SLACK = 0.002

Text = tuple[int, ...]


def prove(folder: Path, weights: list[Weights]) -> str:
    """Raise PlanError unless the plan gives the torch step's results. Return the GPU's name.

    `weights` has the whole model's weights, and then any draft model's. The plan's process has
    ended before torch loads them, so the GPU needs room for only one of the two.
    """
    manifest = Manifest.read(folder)
    gpu, observations = try_the_plan(folder)
    for observation in observations:
        if observation.pick is not None and observation.pick not in _possible_picks(observation):
            problem = f"On {gpu}, in {observation.part}, the plan's token does not fit its logits."
            raise PlanError(problem, REMEDY)
    of_model = [observation for observation in observations if not observation.draft_model]
    _compare_logits(manifest, weights[0], of_model, gpu)
    if manifest.draft_model:
        of_draft_model = [observation for observation in observations if observation.draft_model]
        _compare_logits(manifest.draft_model, weights[1], of_draft_model, gpu)
    return gpu


def _compare_logits(
    graph: Manifest, weights: Weights, observations: list[Observation], gpu: str
) -> None:
    """Raise PlanError if any logits differ from the torch step's by more than rounding explains."""
    step = from_json(graph.step)
    is_coarse = step.has_fp8_kernels or step.decoder.has_experts
    limit = _COARSE_ROUNDING if is_coarse else _ROUNDING[step.dtype]
    texts = [tuple(observation.tokens) for observation in observations]
    torch_logits = _torch_logits(graph, weights, texts)
    for observation, text in zip(observations, texts, strict=True):
        expected = torch_logits[text]
        if not expected.isfinite().all():
            raise UnprovedError("The torch step's logits are not finite.")
        difference = distance(observation.logits, expected)
        if not difference <= limit:  # written so that a NaN fails too
            raise PlanError(
                f"On {gpu}, in {observation.part}, the plan's logits differ from the torch step's "
                f"by {difference:.2g} of their spread, where rounding explains {limit}.",
                REMEDY,
            )


def distance(logits: Tensor, expected: Tensor) -> float:
    """Return the spread of the two vectors' difference, as a share of the expected one's spread.

    A shift of all the logits changes no probability, so it does not count.
    """
    return float((logits - expected).std() / expected.std())


def _torch_logits(graph: Manifest, weights: Weights, texts: list[Text]) -> dict[Text, Tensor]:
    """Return the torch step's logits [V] after each text. A text that repeats is run only once.

    Each is run as a prompt, so that no tree, batch or moved cache entry is involved.
    """
    blocks = range(1, 1 + blocks_needed(graph))
    manifest = for_one_request(graph, cache_blocks=blocks.stop)
    no_folder = Path()  # the executor is given its weights, and so reads no file
    device = TorchExecutor.open_device(no_folder)
    try:
        with device.scope():
            on_device = ((name, weight.to(device.torch_device)) for name, weight in weights)
            # No name may hold the executor, or closing the worker would not free its memory.
            runners = [
                Runner(manifest, TorchExecutor(manifest, no_folder, device, on_device, eager=True))
            ]
        logits = {}
        with closing(Worker(manifest, runners)) as worker:
            for text in texts:
                if text not in logits:
                    worker.apply(Reset())
                    logits[text] = prefill(worker, manifest, list(text), blocks=blocks).logits
        return logits
    except Exception as cause:  # of torch, CUDA or Triton, none of which is the plan's fault
        reason = " ".join(str(cause).split())[:300]
        raise NoReferenceError(
            f"The torch step failed ({type(cause).__name__}: {reason})."
        ) from cause


def _possible_picks(observation: Observation) -> list[int]:
    """Return the tokens that the sampler may rightly pick from the plan's own logits.

    There may be several, since a tie, or a token at the edge of a cutoff, may go either way.
    """
    logits = observation.logits
    if not observation.is_sampled:
        (likeliest,) = torch.where(logits == logits.max())
        return likeliest.tolist()
    sorted_logits, tokens = logits.sort(descending=True)
    position = len(observation.tokens)
    noise = gumbel_noise([(SEED, position)], len(logits), logits.device)[0]
    scores = sorted_logits + noise[tokens]
    fewest = _count_kept(sorted_logits, SAMPLED.top_p - _TOP_P_SLACK, slack=0.0)
    most = _count_kept(sorted_logits, SAMPLED.top_p + _TOP_P_SLACK, slack=_LOGIT_SLACK)
    return [int(tokens[scores[:count].argmax()]) for count in range(fewest, most + 1)]


def _count_kept(sorted_logits: Tensor, top_p: float, slack: float) -> int:
    """Return how many of the likeliest tokens top-k and then top-p leave.

    A token whose logit is within `slack` of a cutoff is kept.
    """
    kth_logit = sorted_logits[: SAMPLED.top_k][-1]
    top_k = sorted_logits[sorted_logits >= kth_logit - slack]
    last_in_top_p = int((top_k.softmax(0).cumsum(0) < top_p).sum())
    return int((top_k >= top_k[last_in_top_p] - slack).sum())
