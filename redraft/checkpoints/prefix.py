"""A PEFT prefix-tuning or prompt-tuning folder."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from redraft.checkpoints.hub import ADAPTER_CONFIG, Source
from redraft.checkpoints.lora import ADAPTER_FILES
from redraft.checkpoints.tensor_files import TensorFiles
from redraft.errors import CheckpointError
from redraft.jsonfile import read_object
from redraft.models.decoder import DecoderConfig

_TENSOR = "prompt_embeddings"
# PEFT saves what any encoder made of the tokens, so P-tuning's folder is like prompt tuning's.
_KINDS = ("PREFIX_TUNING", "PROMPT_TUNING", "P_TUNING")
_REMEDY = "Give a folder that PEFT's save_pretrained wrote."


class Prefix(NamedTuple):
    """Tuned virtual tokens: either each layer's keys and values, or input embeddings."""

    layers: Tensor | None = None  # [L, 2 * key-value heads, tokens, head size]
    embeddings: Tensor | None = None  # [tokens, H]


def read_prefix(folder: Path, model: DecoderConfig) -> Prefix:
    config = _read_config(folder)
    files = TensorFiles(Source(str(folder), folder, None), entry_points=ADAPTER_FILES)
    missing_or_extra = files.stored.keys() ^ {_TENSOR}
    if missing_or_extra:
        raise CheckpointError(
            f"{folder} must hold {_TENSOR} alone, but see {min(missing_or_extra)}. {_REMEDY}"
        )
    tokens = config.get("num_virtual_tokens")
    if config["peft_type"] != "PREFIX_TUNING":
        return Prefix(embeddings=_read_tensor(files, folder, shape=(tokens, model.hidden_size)))

    if model.is_hybrid:
        raise CheckpointError(
            f"{folder} has keys and values for every layer, and this model's recurrent layers "
            "take none. Use prompt tuning."
        )
    if len(model.caches) < len(model.layers) or len(set(model.caches)) > 1:
        raise CheckpointError(
            f"{folder} has keys and values of one size for every layer, and this model's layers "
            "differ in theirs or share them. Use a LoRA, with `redraft build --lora`."
        )
    layers = len(model.attentions)
    cache = model.attentions[0].cache
    flat = _read_tensor(files, folder, shape=(tokens, layers * cache.heads * cache.head_size))
    by_head = flat.view(len(flat), layers, cache.heads, cache.head_size)
    return Prefix(layers=by_head.permute(1, 2, 0, 3).contiguous())


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / ADAPTER_CONFIG
    config = read_object(path, CheckpointError, _REMEDY)
    for key, allowed in (("peft_type", _KINDS), ("task_type", ("CAUSAL_LM",))):
        if config.get(key) not in allowed:
            raise CheckpointError(
                f"{path} sets {key} to {config.get(key)!r}, and a prefix needs "
                f"{' or '.join(allowed)}. A LoRA is merged by `redraft build --lora`."
            )
    return config


def _read_tensor(files: TensorFiles, folder: Path, shape: tuple[object, int]) -> Tensor:
    """Return the folder's one tensor in fp32, which must have this `shape`."""
    stored_shape = files.stored[_TENSOR].shape
    if stored_shape != shape:
        raise CheckpointError(
            f"{folder} has a prefix of shape {list(stored_shape)}, where its num_virtual_tokens "
            f"and this model call for {list(shape)}. Use one that was tuned for this model."
        )
    return files.read(_TENSOR).float()
