"""The config.json of an EAGLE-3 or DFlash draft head: which kind it is, and its checked keys."""

import reprlib
from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any

from transformers import CONFIG_MAPPING, GenerationConfig, PretrainedConfig

from redraft.checks import Flag, Rule, integers, lists, numbers, one_of, validate
from redraft.errors import CheckpointError, OptionError
from redraft.models.families import FAMILIES, MULTIMODAL

Json = Mapping[str, Any]

EAGLE3_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_Size = Annotated[int, integers(1, 2**24)]
_Index = Annotated[int, integers(0)]
_Ids = Annotated[tuple[int, ...], lists(_Index, "layer ids", 256)]
_Object = Annotated[Any, Rule(dict[str, Any], "an object")]
_LayerType = Annotated[str, one_of(("full_attention", "sliding_attention"))]

# The keys that describe a draft head's layers, as they would a model's, each with its rule.
LAYER_KEYS: Json = {
    "vocab_size": _Size,
    "hidden_size": _Size,
    "intermediate_size": _Size,
    "head_dim": _Size,
    "num_attention_heads": _Size,
    "num_key_value_heads": _Size,
    "attention_bias": Flag,
    "mlp_bias": Flag,
    "rope_scaling": _Object,
    "rope_parameters": _Object,
    "quantization_config": _Object,
    "num_hidden_layers": Annotated[int, integers(1, 256)],
    "max_position_embeddings": Annotated[int, integers(1)],
    "hidden_act": Annotated[str, one_of(("silu", "swish"))],
    "rms_norm_eps": Annotated[float, numbers(0, 1)],
    "rope_theta": Annotated[float, numbers(0, 1e30, above=True)],
}
_SHARED_KEYS: Json = {
    **LAYER_KEYS,
    "draft_vocab_size": _Size,
    "target_hidden_size": _Size,
    "num_target_layers": _Size,
    "eagle_aux_hidden_state_layer_ids": _Ids,
    "aux_hidden_state_layer_ids": _Ids,
    "sliding_window": _Size,
    "layer_types": Annotated[tuple[str, ...], lists(_LayerType, "kinds of layer")],
}
# All the keys that are read, for each kind of draft head.
_RULES: Mapping[str, Json] = {
    "eagle3": {
        **_SHARED_KEYS,
        **dict.fromkeys(EAGLE3_FLAGS, Flag),
        "use_sliding_window": Flag,
        "model_type": Annotated[str, one_of(("llama", "qwen3"))],
    },
    "dflash": {
        **_SHARED_KEYS,
        "sample_from_anchor": Flag,
        "sliding_window_non_causal": Flag,
        "is_causal": Flag,
        "causal": Flag,
        "use_swa": Flag,
        "block_size": Annotated[int, integers(2, 64)],
        "mask_token_id": _Index,
        "target_layer_ids": _Ids,
    },
}
# The objects whose keys are read as if they were at the top. A later one overrides an earlier.
_SECTIONS = {
    "eagle3": ("transformer_layer_config", "eagle_config"),
    "dflash": ("transformer_layer_config", "dflash_config"),
}
# In `eagle_config`, this key numbers the layers' outputs. Anywhere else it numbers their inputs.
_EAGLE3_OUTPUT_IDS = ("eagle_config", "eagle_aux_hidden_state_layer_ids")
# Keys that change the maths, each with the only value that is implemented.
_FIXED_VALUES = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "next_layer_regular": True,
    "parallel_draft_step": 1,
    "partial_rotary_factor": 1,
    "position_embedding_type": "rope",
}
# Keys for training, for other runtimes, or for the record. transformers' own are added to them.
_HARMLESS_KEYS = {
    "auto_map",
    "torch_dtype",
    "tie_word_embeddings",
    "initializer_range",
    "attention_dropout",
    "pretraining_tp",
    "max_window_layers",
    "use_sliding_window",
    "tie_encoder_decoder",
    "speculators_config",
    "speculators_model_type",
    "speculators_version",
    "max_anchors",
    "embed_requires_grad",
    "parallel_draft_heads_num_layers",
    "has_lm_head",
    "redraft",
    "target_model_type",
    "loss_decay_gamma",
    "num_anchors",
    "use_bfloat16",
    "torchscript",
}
# Keys that models' configs have, or that vLLM adds, beyond the fields of transformers' classes.
_LEFTOVER_KEYS = {
    "truncated_vocab_size",
    "full_attention_interval",
    "mamba_ssm_dtype",
    "mtp_num_hidden_layers",
    "mtp_use_dedicated_embeddings",
}


def head_kind(raw: Json) -> str | None:
    """Return "eagle3" or "dflash" if this config.json describes such a draft head, or else None."""
    names = _type_names(raw)
    if "dflash" in names:
        return "dflash"
    if "eagle3" in names or "draft_vocab_size" in raw:
        return "eagle3"
    return None


def relative_kind(raw: Json) -> str | None:
    """If this config.json is for a related method that redraft does not implement, name it.

    Some of these would pass for EAGLE-3 or DFlash, and then draft badly.
    """
    names = _type_names(raw)
    keys = dict(raw)
    if isinstance(raw.get("dflash_config"), dict):
        keys.update(raw["dflash_config"])
    # A whole model may have keys for its MTP layers too, and is a fine draft model.
    is_whole_model = raw.get("model_type") in list(FAMILIES)
    has_mtp_keys = any(key.startswith(("mtp_", "num_nextn_")) for key in raw)
    # EAGLE-1's authors call theirs a model of one layer, with a key for the bias of its `fc`.
    is_like_eagle = "eagle" in names or ("bias" in raw and raw.get("num_hidden_layers") == 1)

    if "dspark" in names or keys.get("markov_rank"):
        return "DSpark"
    if "dflash2" in names:
        return "DFlash2"
    if "medusa" in names or "medusa_num_heads" in raw:
        return "Medusa"
    if "peagle" in names:
        return "P-EAGLE"
    if "mtp" in names or (has_mtp_keys and not is_whole_model):
        return "MTP"
    if is_like_eagle and head_kind(raw) is None:
        return "EAGLE-1 or EAGLE-2"
    return None


def relative_refusal(name: str, relative: str) -> CheckpointError:
    if relative == "MTP":
        return CheckpointError(
            f"{name} is a drafter for MTP, which redraft reads only from the model's own "
            "checkpoint. Build a Qwen3.5 checkpoint that has the head, with --drafter mtp."
        )
    return CheckpointError(
        f"{name} is a drafter for {relative}, which redraft does not implement. "
        "Give an EAGLE-3 or DFlash head as --drafter, or use --drafter ngram."
    )


def checked_keys(raw: Json, kind: str, origin: str) -> dict[str, Any]:
    """Gather the keys that are read from all sections, and refuse any that would be misread.

    In the result, `target_layer_ids` numbers the layers' outputs, and the other ids their inputs.
    """
    harmless = {*_HARMLESS_KEYS, *PretrainedConfig().to_dict(), *GenerationConfig().to_dict()}
    rules = _RULES[kind]
    if kind == "eagle3" and not raw.get("transformer_layer_config"):
        raw = _without_leftovers(raw, known={*rules, *harmless, *_FIXED_VALUES, *_SECTIONS[kind]})
    keys = {}
    for section, entries in _sections(raw, kind, origin).items():
        for key, value in entries.items():
            if value in (None, []):
                continue
            name = f"{section}.{key}" if section else key
            if (section, key) == _EAGLE3_OUTPUT_IDS:
                keys["target_layer_ids"] = _check_value(rules[key], value, name, origin)
            elif key in rules:
                keys[key] = _check_value(rules[key], value, name, origin)
            elif key in harmless or key.startswith("_"):
                continue
            elif value != _FIXED_VALUES.get(key, False):  # an unknown key may only be turned off
                raise CheckpointError(
                    f"{origin} sets {name} to {reprlib.repr(value)}, which redraft does not "
                    "implement. Use another head, or remove the key if it changes nothing."
                )
    return keys


def _without_leftovers(raw: Json, known: set[str]) -> Json:
    """Drop the keys that an EAGLE-3 config has kept from its model's, which it began as.

    The code of EAGLE and of SpecForge builds Llama's layer whatever these say.
    """
    leftovers = raw.keys() - known
    if leftovers:  # only then are all the families' configs imported
        leftovers &= _LEFTOVER_KEYS | _keys_of_models()
    # "qwen3" may also mean that the head has Qwen3's layer, which its tensors will show.
    is_llama = "llamaforcausallm" in str(raw.get("architectures")).lower()
    if is_llama and raw.get("model_type") != "qwen3":
        leftovers.add("model_type")
    layer_types = raw.get("layer_types")
    if isinstance(layer_types, list) and len(layer_types) != raw.get("num_hidden_layers"):
        leftovers.add("layer_types")
    return {key: value for key, value in raw.items() if key not in leftovers}


def _keys_of_models() -> set[str]:
    """Return every key that transformers knows for a model that redraft builds."""
    keys: set[str] = set()
    for model_type in (*FAMILIES, *MULTIMODAL):
        if model_type in CONFIG_MAPPING:
            config_class: Any = CONFIG_MAPPING[model_type]
            keys.update(config_class.attribute_map, (field.name for field in fields(config_class)))
    return keys


def _sections(raw: Json, kind: str, origin: str) -> dict[str, dict[str, Any]]:
    """Return the config's nested objects by name, after its top level, which has no name."""
    top_level = {key: value for key, value in raw.items() if key not in _SECTIONS[kind]}
    sections = {"": top_level}
    for name in _SECTIONS[kind]:
        if raw.get(name) is not None:
            sections[name] = _check_value(_Object, raw[name], name, origin)
    if "transformer_layer_config" in sections:
        top_level.pop("model_type", None)  # which then does not describe the layers
    return sections


def _check_value(rule: Any, value: object, name: str, origin: str) -> Any:
    try:
        return validate(rule, value, name)
    except OptionError as cause:
        raise CheckpointError(f"{origin} has a bad {name}: {cause} Correct it.") from cause


def _type_names(raw: Json) -> str:
    """Return one lower-case string, to search, of all that the config calls its architecture."""
    keys = ("architectures", "speculators_model_type", "model_type")
    return str([raw.get(key) for key in keys]).lower()
