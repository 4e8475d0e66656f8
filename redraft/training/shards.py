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
    """What came before each of a shard's A answers, laid end to end. Older shards lack this."""

    prompt_tokens: Tensor
    prompt_lengths: Tensor  # [A]


def laid_end_to_end(texts: Sequence[Sequence[int]], states: Iterable[Tensor]) -> Shard:
    return Shard(
        tokens=torch.tensor([token for text in texts for token in text]).int(),
        hidden=torch.cat([*states]),
        answer=torch.tensor([number for number, text in enumerate(texts) for _ in text]).int(),
    )


def shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:05d}.safetensors"


def write_shard(path: Path, shard: Shard, fingerprint: str, prompts: Prompts | None = None) -> None:
    """Write whole or not at all, so that a killed run leaves only good shards."""
    partial = path.with_suffix(f".{os.getpid()}.partial")
    tensors = shard._asdict() | (prompts._asdict() if prompts else {})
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
    return read_with_prompts(path, fingerprint, largest)[0]


def read_with_prompts(
    path: Path, fingerprint: str, largest: float = _LARGEST_STATE
) -> tuple[Shard, Prompts | None]:
    try:
        path.open("rb").close()  # safetensors calls any file that it cannot open absent
        with safe_open(for_rust(path), "pt", backend="pread") as file:
            metadata, names = file.metadata() or {}, file.keys()
            if int(metadata.get("format_version", 0)) > FORMAT_VERSION:
                raise BuildError(f"{path} comes from a newer redraft. Upgrade redraft.")
            shard, prompts = Shard(*map(file.get_tensor, Shard._fields)), None
            if "prompt_tokens" in names:
                prompts = Prompts(*map(file.get_tensor, Prompts._fields))
    except OSError as cause:
        raise BuildError(describe(cause)) from cause
    except (SafetensorError, ValueError) as cause:
        raise damaged(path) from cause
    author = metadata.get("model_fingerprint", "")
    checksum = _checksum([*shard, *(prompts or ())], author)
    # Older shards have no checksum.
    if not is_sound(shard, largest) or metadata.get("crc32") not in (None, checksum):
        raise damaged(path)
    if author != fingerprint:
        raise BuildError(f"{path} was written by another model. Choose another --data-dir.")
    return shard, prompts


def is_sound(shard: Shard, largest: float = _LARGEST_STATE) -> bool:
    """Whether its values are such as a model writes."""
    tokens, hidden, answer = shard
    return bool(
        tokens.shape == answer.shape == hidden.shape[:-1]
        and hidden.dim() == 2
        and hidden.numel()
        and hidden.abs().max() <= largest  # which NaN fails
        and tokens.min() >= 0
        and torch.equal(answer.unique_consecutive(return_inverse=True)[1], answer.long())
    )


def damaged(path: Path) -> BuildError:
    return BuildError(f"{path} is damaged. Delete it, and it will be made again.")


def _checksum(parts: Iterable[Tensor], fingerprint: str) -> str:
    checksum = zlib.crc32(fingerprint.encode())
    for part in parts:
        checksum = zlib.crc32(part.contiguous().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
