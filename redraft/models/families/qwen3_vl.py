"""The text model of Qwen3-VL, which is Qwen3's as long as there is no image."""

from typing import Any

from redraft.models.decoder import DecoderConfig
from redraft.models.families import qwen3
from redraft.models.family import Family, require


def _decoder(c: Any) -> DecoderConfig:
    require(c, sliding_window=False)  # transformers has no window in this family
    return qwen3.FAMILY.decoder(c)


FAMILY = Family(
    _decoder,
    qwen3.FAMILY.names,
    # A position has three axes, which are equal in a text.
    implements=("mrope_section", "mrope_interleaved"),
)
