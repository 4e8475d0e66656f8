"""What a checkpoint's generation config says: how tokens are chosen, and which ones end a text."""

from collections.abc import Iterable
from typing import Any

from redraft.errors import CheckpointError

# The keys that affect sampling, each with the value that turns it off. The runtime warns of those
# that it cannot follow.
_NEUTRAL_VALUES: dict[str, object] = {
    "do_sample": None,
    "temperature": None,
    "max_new_tokens": None,
    "top_h": None,
    "top_p": 1,
    "typical_p": 1,
    "repetition_penalty": 1,
    "num_beams": 1,
    "top_k": 0,
    "min_p": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "suppress_tokens": [],
    "bad_words_ids": [],
    "sequence_bias": [],
}


def sampling_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of a generation config that change how tokens are chosen."""
    return {
        key: config[key]
        for key, neutral in _NEUTRAL_VALUES.items()
        if config.get(key) not in (None, neutral)
    }


def eos_token_ids(configs: Iterable[dict[str, Any]], model_name: str) -> list[int]:
    """Return every config's `eos_token_id`, which may be one id or a list, in a single list."""
    tokens = []
    for config in configs:
        value = config.get("eos_token_id")
        for token in value if isinstance(value, list) else [value]:
            if type(token) is int:
                tokens.append(token)
            elif token is not None:
                raise CheckpointError(
                    f"{model_name} has {token!r} as an eos_token_id, in config.json or "
                    "generation_config.json. Make it an integer."
                )
    return tokens
