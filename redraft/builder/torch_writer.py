"""The torch back end's weights, as safetensors shards small enough to hold in memory."""

from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from redraft.manifest import WEIGHT_SHARDS
from redraft.models.checkpoint import Weights

_SHARD_BYTES = 200_000_000


def write_safetensors(weights: Weights, folder: Path) -> None:
    for index, shard in enumerate(_shards(weights)):
        path = folder / WEIGHT_SHARDS.replace("*", f"{index:05d}")
        save_file(shard, path)
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors leaves it to its owner alone
        shard.clear()


def _shards(weights: Weights) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, weight in weights:
        shard[name] = weight
        if sum(tensor.nbytes for tensor in shard.values()) >= _SHARD_BYTES:
            yield shard
            shard = {}
    if shard:
        yield shard
