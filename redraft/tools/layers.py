"""Finding the first layer at which an engine departs from transformers.

No special build is needed, since an engine's graph reports each layer's output on request.
"""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from redraft.progress import Reporter
from redraft.runtime.core import EngineCore
from redraft.runtime.outputs.results import Scores
from redraft.tools.driving import score
from redraft.tools.prompts import load_cases
from redraft.tools.reference import find_checkpoint, reference_for_checks
from redraft.tools.verify import rounding_limit


@dataclass(frozen=True)
class LayerCheck:
    """How far the output of one layer, the embeddings or the LM head is from transformers'."""

    name: str
    error: float  # the largest difference, as a share of its token's largest value
    limit: float
    agrees: bool


def compare_layers(
    folder: Path, prompts: Path | None, model: str | None, reporter: Reporter
) -> list[LayerCheck]:
    """Check each layer in order. transformers' layer is fed the same input as the engine's."""
    with closing(EngineCore.open(folder)) as core:
        manifest = core.manifest
        cases = load_cases(prompts, manifest, core.tokenizer)
        checkpoint = find_checkpoint(manifest, model)
        with reporter.task("Running the engine"):
            engine_scores = [score(core, case.tokens) for case in cases]
    reference = reference_for_checks(checkpoint, manifest, reporter)
    with reporter.task("Running transformers"):
        if manifest.recipe.quantize:
            reference.round_weights()
        reference_scores = [
            reference.layer_by_layer(case.tokens, scores.layer_states)
            for case, scores in zip(cases, engine_scores, strict=True)
        ]
    return _compare(
        actual=_outputs_by_name(engine_scores),
        expected=_outputs_by_name(reference_scores),
        limit=rounding_limit(manifest, of_layers=True),
    )


def _outputs_by_name(scores_by_prompt: list[Scores]) -> dict[str, Tensor]:
    """The embeddings, each layer's output and the logits, each as [all prompts' tokens, width]."""
    states = torch.cat([scores.layer_states.float() for scores in scores_by_prompt], dim=1)
    outputs = {"the embeddings": states[0]}
    for index, layer_output in enumerate(states[1:]):
        outputs[f"layer {index}"] = layer_output
    outputs["the head"] = torch.cat([scores.logits for scores in scores_by_prompt])
    return outputs


def _compare(
    actual: dict[str, Tensor], expected: dict[str, Tensor], limit: float
) -> list[LayerCheck]:
    from polygraphy.comparator import IterationResult, SimpleCompareFunc
    from polygraphy.logger import G_LOGGER

    # A few tokens have states a thousand times as large as the others', so each has its own scale.
    scales = {name: x.abs().amax(1, keepdim=True).clamp(min=1e-30) for name, x in expected.items()}

    def scaled(outputs: dict[str, Tensor]) -> IterationResult:
        return IterationResult({name: (x / scales[name]).numpy() for name, x in outputs.items()})

    with G_LOGGER.verbosity(G_LOGGER.CRITICAL), np.errstate(all="ignore"):
        verdicts = SimpleCompareFunc(atol=limit, rtol=0)(scaled(actual), scaled(expected))
    checks = []
    for name in actual:
        verdict = verdicts[name]
        checks.append(LayerCheck(name, float(verdict.max_absdiff), limit, agrees=bool(verdict)))
    return checks
