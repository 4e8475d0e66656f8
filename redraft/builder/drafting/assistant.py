"""What Gemma 4's assistant adds to an engine."""

from dataclasses import replace
from functools import partial

import torch

from redraft.builder.drafting.speculative import BuildContext, SpeculativeConfig, TreeShape
from redraft.checkpoints.drafters.assistant_files import StoredAssistant
from redraft.errors import OptionError
from redraft.format.recipe import Recipe
from redraft.models.decoder import SUMMED
from redraft.models.drafters.assistant import AssistantConfig
from redraft.models.quantization import matrices_of
from redraft.models.spec import Indivisible
from redraft.plugins.ops.quantized import BLOCK

# Each depth reads the whole assistant, which is 1 to 2% of its model. Neither tree is tuned.
_GPU_TREE = TreeShape(beams=8, draft_len=6, max_nodes=32)
_CPU_TREE = TreeShape(beams=4, draft_len=4, max_nodes=16)


def configure_assistant(build: BuildContext, chains: int, past_the_end: int) -> SpeculativeConfig:
    """`past_the_end` is how many positions a root can lie beyond max_seq_len."""
    assert build.source is not None
    stored = StoredAssistant(build.source, build.checkpoint)
    for warning in stored.warnings:
        build.reporter.say(warning)
    config = stored.config(positions=build.max_seq_len + past_the_end)
    if obstacle := _obstacle_to_splitting(config, build.recipe):
        raise OptionError(
            f"--tp-size {build.recipe.ranks} does not divide the assistant: see {obstacle}. "
            "Lower it, or use --drafter ngram."
        )
    default_tree = _GPU_TREE if build.for_gpu else _CPU_TREE
    return SpeculativeConfig(
        tree=replace(build, default_tree=default_tree).tree(most_beams=config.scored_tokens),
        chains=chains,
        graph_drafter=config,
        load_weights=partial(stored.weights, config, build.max_seq_len),
    )


def _obstacle_to_splitting(config: AssistantConfig, recipe: Recipe) -> str | None:
    """Words for the part of the assistant that the recipe's ranks cannot share, if there is one."""
    if recipe.ranks == 1:
        return None
    try:
        with torch.device("meta"):
            matrices = matrices_of(config.split(recipe.ranks).build())
    except Indivisible as cause:
        return str(cause)
    is_quantized = recipe.quantize or recipe.draft_quantize
    for name, matrix in matrices.items():
        if name.endswith(SUMMED) and matrix.bias is not None:
            return "its biases, which every rank would add"
        if name.endswith(SUMMED) and is_quantized and matrix.in_features % BLOCK:
            return f"its quantized blocks of {BLOCK}, which would be cut in {name}"
    return None
