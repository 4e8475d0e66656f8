"""Training data on disk: the model's answers, its hidden states and the prompts, in shards."""

import os
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from redraft.errors import BuildError
from redraft.format.paths import describe, for_rust, writing

FORMAT_VERSION = 1
# A hidden state is normalized, and must fit fp16, in which an engine may compute it.
_LARGEST_STATE = torch.finfo(torch.float16).max


class Shard(NamedTuple):
    """Answers laid end to end, T tokens in all."""

    tokens: Tensor  # [T]
    hidden: Tensor  # [T, H] in bf16, the state whose logits chose the token
    answer: Tensor  # [T], the number of the answer that the token belongs to


class Prompts(NamedTuple):
    """The prompts of a shard's A answers, laid end to end. Older shards have none."""

    prompt_tokens: Tensor
    prompt_lengths: Tensor  # [A]


def laid_end_to_end(texts: Sequence[Sequence[int]], states: Iterable[Tensor]) -> Shard:
    """A shard of several texts. `states` has a tensor for each text, with a row for each token."""
    return Shard(
        tokens=torch.tensor([token for text in texts for token in text]).int(),
        hidden=torch.cat(list(states)),
        answer=torch.tensor([number for number, text in enumerate(texts) for _ in text]).int(),
    )


def shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:05d}.safetensors"


def write_shard(path: Path, shard: Shard, fingerprint: str, prompts: Prompts | None = None) -> None:
    """Write the file atomically, so that a killed run leaves only whole shards."""
    partial = path.with_suffix(f".{os.getpid()}.partial")
    tensors = _named_tensors(shard, prompts)
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "model_fingerprint": fingerprint,
        "crc32": _checksum(tensors.values(), fingerprint),
    }
    with writing(path, "--data-dir"):
        try:
            save_file(tensors, partial, metadata)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def read_shard(path: Path, fingerprint: str, largest: float = _LARGEST_STATE) -> Shard:
    shard, _ = read_with_prompts(path, fingerprint, largest)
    return shard


def read_with_prompts(
    path: Path, fingerprint: str, largest: float = _LARGEST_STATE
) -> tuple[Shard, Prompts | None]:
    """Read a shard, and refuse it if it is damaged or comes from another model.

    `fingerprint` identifies the model, and `largest` bounds the values of a hidden state.
    """
    try:
        path.open("rb").close()  # safetensors reports any file that it cannot open as absent.
        with safe_open(for_rust(path), "pt", backend="pread") as file:
            metadata = file.metadata() or {}
            if int(metadata.get("format_version", 0)) > FORMAT_VERSION:
                raise BuildError(f"{path} comes from a newer redraft. Upgrade redraft.")
            stored_names = file.keys()
            shard = Shard(*(file.get_tensor(name) for name in Shard._fields))
            prompts = None
            if "prompt_tokens" in stored_names:
                prompts = Prompts(*(file.get_tensor(name) for name in Prompts._fields))
    except OSError as cause:
        raise BuildError(describe(cause)) from cause
    except (SafetensorError, ValueError) as cause:
        raise damaged_shard_error(path) from cause

    stored_fingerprint = metadata.get("model_fingerprint", "")
    checksum = _checksum(_named_tensors(shard, prompts).values(), stored_fingerprint)
    stored_checksum = metadata.get("crc32", checksum)  # Older shards have none.
    if not is_sound(shard, largest) or stored_checksum != checksum:
        raise damaged_shard_error(path)
    if stored_fingerprint != fingerprint:
        raise BuildError(f"{path} was written by another model. Choose another --data-dir.")
    return shard, prompts


def is_sound(shard: Shard, largest: float = _LARGEST_STATE) -> bool:
    """Whether a shard's shapes agree, and its values are ones that a model could have written."""
    tokens, hidden, answer = shard
    shapes_agree = hidden.dim() == 2 and tokens.shape == answer.shape == hidden.shape[:-1]
    if not shapes_agree or hidden.numel() == 0:
        return False
    states_in_range = bool(hidden.abs().max() <= largest)  # A NaN fails this too.
    _, numbered_from_zero = answer.unique_consecutive(return_inverse=True)
    answers_in_order = torch.equal(numbered_from_zero, answer.long())
    return states_in_range and answers_in_order and bool(tokens.min() >= 0)


def damaged_shard_error(path: Path) -> BuildError:
    return BuildError(f"{path} is damaged. Delete it, and it will be made again.")


def _named_tensors(shard: Shard, prompts: Prompts | None) -> dict[str, Tensor]:
    """The tensors of a shard's file, in the order in which the checksum takes them."""
    tensors = shard._asdict()
    if prompts is not None:
        tensors |= prompts._asdict()
    return tensors


def _checksum(tensors: Iterable[Tensor], fingerprint: str) -> str:
    checksum = zlib.crc32(fingerprint.encode())
    for tensor in tensors:
        checksum = zlib.crc32(tensor.contiguous().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
