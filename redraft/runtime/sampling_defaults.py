"""A checkpoint's own sampling defaults, as the settings of SamplingParams."""

from typing import Any, NamedTuple

from redraft.errors import OptionError
from redraft.format.manifest import Manifest
from redraft.runtime.params import SamplingParams

# The keys of generation_config.json that redraft has, and their names in SamplingParams.
_SETTING_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
}


class SamplingDefaults(NamedTuple):
    settings: dict[str, Any]  # as keywords of SamplingParams
    unusable: dict[str, Any]  # keys that redraft lacks, and values that are out of range


def sampling_defaults(manifest: Manifest) -> SamplingDefaults:
    """As in vLLM, only the keys that the checkpoint states count, so transformers' own top_k of
    50 does not. As in transformers, `do_sample: false` is greedy whatever the temperature."""
    config = dict(manifest.generation_config or {})
    if isinstance(config.get("do_sample"), bool):
        do_sample = config.pop("do_sample")
        config["temperature"] = config.get("temperature", 1.0) if do_sample else 0.0
    settings = {}
    unusable = {}
    for key, value in config.items():
        name = _SETTING_NAMES.get(key)
        if name is not None and _is_valid(name, value):
            settings[name] = value
        else:
            unusable[key] = value
    return SamplingDefaults(settings, unusable)


def _is_valid(name: str, value: Any) -> bool:
    try:
        SamplingParams(**{name: value})
    except OptionError:
        return False
    return True
