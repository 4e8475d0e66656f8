"""Granite: Llama's layer, with four constant factors."""

from dataclasses import replace
from typing import Any

from redraft.models.decoder import DecoderConfig
from redraft.models.families import llama
from redraft.models.family import Family, positive
from redraft.models.norms import RMSNormSpec, ScaleSpec

FACTORS = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")


def with_factors(model: DecoderConfig, c: Any) -> DecoderConfig:
    damped = {"output_norm": ScaleSpec(c.residual_multiplier)}
    model = model.varied(lambda index: {"scale": c.attention_multiplier, **damped}, mlp=damped)
    # In the last norm, so that a drafter that reuses the head gets logits of the right size too.
    norm = RMSNormSpec(c.rms_norm_eps, gain=1 / positive(c, "logits_scaling"))
    return replace(model, embedding_norm=ScaleSpec(c.embedding_multiplier), norm=norm)


def _decoder(c: Any) -> DecoderConfig:
    return with_factors(llama.FAMILY.decoder(c), c)


FAMILY = Family(_decoder, llama.NAMES, implements=FACTORS)
