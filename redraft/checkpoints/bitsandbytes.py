"""Pointing an adapter that was trained on a bitsandbytes model to the plain model."""

import os
import re
import shlex
from typing import Any

from redraft.checkpoints.hub import ADAPTER_CONFIG, Source
from redraft.checkpoints.quantized_config import find_settings
from redraft.errors import CheckpointError

# As in unsloth/Qwen3-8B-unsloth-bnb-4bit, which was made from unsloth/Qwen3-8B.
_ENDING = re.compile(r"(-unsloth)?-bnb-[48]bit$", re.IGNORECASE)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


class BitsandbytesBase(CheckpointError):
    """Its message ends with a command."""


def refuse_bitsandbytes_base(base: Source, config: dict[str, Any], adapter: Source) -> None:
    """If `config` is of a bitsandbytes model, give the command that builds on the plain one."""
    settings = find_settings(config)
    if not isinstance(settings, dict):
        return
    is_loaded_in_bits = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    if settings.get("quant_method") != "bitsandbytes" and not is_loaded_in_bits:
        return
    plain_name = _plain_name(base, config)
    advice = "giving it as MODEL" if plain_name is None else "probably with"
    words = ["redraft", "build", plain_name or "MODEL", "--lora", adapter.name, "--out", "engine"]
    raise BitsandbytesBase(
        f"The base of the adapter {adapter.name} is {base.name}, which bitsandbytes has "
        "quantized, and redraft does not read that. The adapter also fits the model that it was "
        f"quantized from. Name that as base_model_name_or_path in {ADAPTER_CONFIG}, or build on "
        f"it, {advice}:\n{shlex.join(words)}"
    )


def _plain_name(base: Source, config: dict[str, Any]) -> str | None:
    """Guess the plain model: from this one's name, or from the name that it was loaded by."""
    for name in (base.name, str(config.get("_name_or_path"))):
        plain_name = _ENDING.sub("", name)
        if plain_name == base.name:
            continue
        # Unlike Path's method, this takes any text for a path.
        is_folder = os.path.isfile(f"{plain_name}/config.json")  # noqa: PTH113
        if is_folder or _HUB_NAME.fullmatch(plain_name):
            return plain_name
    return None
