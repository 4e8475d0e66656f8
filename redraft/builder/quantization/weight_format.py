"""How a model's matrices are stored, from --quantize, the back end and the checkpoint's codes."""

from typing import NamedTuple

import torch

from redraft.backends import BackendChoice, BackendTraits
from redraft.builder.quantization.published_schemes import QuantTarget, with_published_schemes
from redraft.builder.quantization.sensitive import with_sensitive_in_int8
from redraft.builder.tensorrt.targets import all_have_fp8, choose_targets
from redraft.checkpoints.checkpoint import Checkpoint
from redraft.format.recipe import DTYPES, Recipe
from redraft.models.decoder import Decoder, DecoderConfig
from redraft.models.quantization import width_off_block
from redraft.plugins.lowering.lower_quantized import TENSORRT_BLOCKS
from redraft.plugins.ops.quantized import BLOCK
from redraft.progress import Reporter


class WeightFormat(NamedTuple):
    """The format of every matrix that has no scheme of its own."""

    precision: str | None  # None leaves it in the engine's dtype
    int4_block: int = BLOCK  # the weights that share a scale
    quantize_lm_head: bool = True  # to int8, when the layers are quantized


def choose_weight_format(
    precision: str | None, checkpoint: Checkpoint, traits: BackendTraits
) -> WeightFormat:
    """TensorRT has kernels neither for the smallest int4 block nor for an int8 LM head. So a plan
    gets the largest block that fits the model's widths, and its LM head is not quantized."""
    if not traits.compiles_plan or precision in (None, "int8"):
        return WeightFormat(precision)
    if precision == "fp8":
        return WeightFormat(precision, quantize_lm_head=False)
    with torch.device("meta"):
        decoder = Decoder(checkpoint.config.decoder, 1)
    for block in TENSORRT_BLOCKS:
        if not width_off_block(decoder, block):  # the block divides every width
            return WeightFormat(precision, int4_block=block, quantize_lm_head=False)
    return WeightFormat(precision)


def quantized_decoder(
    checkpoint: Checkpoint,
    weight_format: WeightFormat,
    recipe: Recipe,
    choice: BackendChoice,
    reporter: Reporter,
    *,
    ranks: int,
) -> DecoderConfig:
    """The model's config, with a scheme for each matrix that departs from `weight_format`.

    Those are the matrices that keep a quantized checkpoint's codes, or that int4 would hurt most.
    """
    dtype = getattr(torch, DTYPES[str(recipe.dtype)])
    if checkpoint.quantized:
        target = QuantTarget(
            traits=choice.traits,
            dtype=dtype,
            quantize=weight_format.precision,
            gpus_have_fp8=all_have_fp8(choose_targets(recipe, choice)),
            ranks=ranks,
        )
        return with_published_schemes(checkpoint, target, reporter)
    model = checkpoint.config.decoder
    # On a back end with no int8 kernels, the matrices kept in int8 would be the slow ones.
    if weight_format.precision == "int4" and choice.traits.has_int8_kernels:
        return with_sensitive_in_int8(model, weight_format.int4_block, dtype)
    return model
