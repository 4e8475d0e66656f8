"""Training data on disk: the model's answers and its hidden states, in shards."""

import os
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from redraft.errors import BuildError

FORMAT_VERSION = 1


class Shard(NamedTuple):
    """Answers laid end to end, T tokens in all."""

    tokens: Tensor  # [T]
    hidden: Tensor  # [T, H] in bf16, the state whose logits chose the token
    answer: Tensor  # [T], the number of the answer that the token belongs to


def shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:05d}.safetensors"


def write_shard(path: Path, shard: Shard, fingerprint: str) -> None:
    """Write whole or not at all, so that a killed run leaves only good shards."""
    partial = path.with_suffix(f".{os.getpid()}.partial")
    metadata = {"format_version": str(FORMAT_VERSION), "model_fingerprint": fingerprint}
    try:
        save_file(shard._asdict(), partial, metadata)
        partial.replace(path)
    except (OSError, SafetensorError) as cause:
        raise BuildError(
            f"Cannot write {path}: {cause}. Free some space, or choose another --data-dir."
        ) from cause
    finally:
        partial.unlink(missing_ok=True)


def read_shard(path: Path, fingerprint: str) -> Shard:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if int(metadata.get("format_version", 0)) > FORMAT_VERSION:
                raise BuildError(f"{path} comes from a newer redraft. Upgrade redraft.")
            if metadata.get("model_fingerprint") != fingerprint:
                raise BuildError(f"{path} was written by another model. Choose another --data-dir.")
            return Shard(*(file.get_tensor(name) for name in Shard._fields))
    except (OSError, SafetensorError) as cause:
        raise BuildError(f"{path} is damaged. Delete it, and it will be made again.") from cause
