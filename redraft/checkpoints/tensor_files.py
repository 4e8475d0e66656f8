"""A checkpoint's weight files, read one tensor at a time."""

import glob
import pickle
import zipfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from redraft.checkpoints.hub import Source
from redraft.errors import CheckpointError
from redraft.format.paths import for_rust, stamp
from redraft.jsonfile import read_object

# In transformers' order of preference. Any other weight file in the folder is left alone.
_ENTRY_POINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_FLOATS = {
    "F16",
    "BF16",
    "F32",
    "F64",
    *map(str, (torch.half, torch.bfloat16, torch.float, torch.double)),
}
_LONGEST_NAME = 255  # of a file, in bytes
_DOWNLOAD_AGAIN = "Download or save the checkpoint again."


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    key: str  # its name in that file
    shape: tuple[int, ...]
    dtype: str
    cut: Callable[[Tensor], Tensor] | None = None  # if it is a part of what the file has there


class TensorFiles:
    def __init__(
        self,
        source: Source,
        rename: Callable[[str], str | None] = str,
        entry_points: tuple[str, ...] = _ENTRY_POINTS,
    ) -> None:
        """`rename` gives each tensor the name to go by, or None to leave it out."""
        self._origin = source.name
        self.stored: dict[str, StoredTensor] = {}
        # Not mapped, or a tensor would change if the file were saved again.
        self._open = lru_cache(2)(lambda path: safe_open(for_rust(path), "pt", backend="pread"))
        self._read_to_cut = lru_cache(2)(self.read_whole)  # codes and their scales
        files = _weight_files(source, entry_points)
        self._stamps = {path: stamp(path) for path in files}
        for path, names in files.items():
            for key, tensor in _list_tensors(path).items():
                if (names is not None and key not in names) or (name := rename(key)) is None:
                    continue
                if (other := self.stored.setdefault(name, tensor).key) != key:
                    raise CheckpointError(
                        f"{source.name} holds both {other} and {key}, which name one weight. "
                        f"{_DOWNLOAD_AGAIN}"
                    )

    def read(self, name: str) -> Tensor:
        stored = self.stored[name]
        if stored.cut is None:
            return self.read_whole(stored.path, stored.key)
        return stored.cut(self._read_to_cut(stored.path, stored.key)).clone(
            memory_format=torch.contiguous_format
        )

    def forget(self) -> None:
        """Free what was kept to make the next reads quick."""
        self._read_to_cut.cache_clear()
        self._open.cache_clear()

    def read_whole(self, path: Path, key: str) -> Tensor:
        try:
            if path.suffix != ".safetensors":
                return _unpickle(path)[key].detach().clone()
            return self._open(path).get_tensor(key)
        except (SafetensorError, OSError) as cause:
            raise CheckpointError(f"Cannot read {path}: {cause}. {_DOWNLOAD_AGAIN}") from cause
        finally:
            if stamp(path) != self._stamps[path]:
                raise CheckpointError(
                    f"{path} changed while it was being read. Wait until it is saved; try again."
                )

    def check(
        self,
        expected: Mapping[str, tuple[int, ...]],
        ignored: tuple[str, ...] = (),
        others: Collection[str] = (),
    ) -> None:
        """Require exactly the `expected` floats, beside `others` and the `ignored` endings."""
        for name, shape in expected.items():
            stored = self.stored.get(name)
            if stored is None:
                raise CheckpointError(
                    f"{self._origin} lacks the tensor {name}, which its config.json calls for. "
                    f"Check that config.json belongs to these weights. {_DOWNLOAD_AGAIN}"
                )
            if stored.dtype not in _FLOATS:
                raise CheckpointError(
                    f"{name} in {stored.path} is {stored.dtype}: another tool has quantized it, "
                    "and config.json does not say how. Build from the original weights."
                )
            if stored.shape != shape:
                raise CheckpointError(
                    f"{name} in {stored.path} has shape {list(stored.shape)}, but config.json "
                    f"calls for {list(shape)}. Check that config.json belongs to these weights."
                )
        for name, stored in self.stored.items():
            if name not in expected and name not in others and not name.endswith(ignored):
                raise CheckpointError(
                    f"{stored.path} holds the tensor {stored.key}, which config.json has no place "
                    "for. Check that config.json belongs to these weights."
                )


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(tensors, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it to its owner alone


def _weight_files(source: Source, entry_points: tuple[str, ...]) -> Mapping[Path, set[str] | None]:
    """Each file to read, with the tensors that the index assigns to it."""
    for name in entry_points:
        path = source.folder / name
        if not path.exists():
            source.fetch([name])
        if not (path.exists() or path.is_symlink()):
            continue
        if path.suffix != ".json":
            return {path: None}
        weight_map = read_object(path, CheckpointError, _DOWNLOAD_AGAIN).get("weight_map")
        if not isinstance(weight_map, dict):
            raise CheckpointError(f"{path} has no weight_map. {_DOWNLOAD_AGAIN}")
        shards: dict[Path, set[str]] = {}
        for tensor, shard in weight_map.items():
            if not isinstance(shard, str) or Path(shard).name != shard or not _is_name(shard):
                raise CheckpointError(
                    f"{path} puts {tensor} in {shard!r}, outside its folder. {_DOWNLOAD_AGAIN}"
                )
            shards.setdefault(source.folder / shard, set()).add(tensor)
        if absent := [glob.escape(shard.name) for shard in shards if not shard.exists()]:
            source.fetch(absent)
        if not all(shard.exists() for shard in shards):
            source.check_hub()
        return shards
    source.check_hub()
    raise CheckpointError(
        f"{source.name} has no weights: expected one of {', '.join(entry_points)}. "
        "Save it with save_pretrained."
    )


def _is_name(text: str) -> bool:
    return text.isprintable() and 0 < len(text.encode()) <= _LONGEST_NAME


def _list_tensors(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as raw:
            start = raw.read(64)
    except OSError as cause:
        raise CheckpointError(f"Cannot read {path}: {cause.strerror}. {_DOWNLOAD_AGAIN}") from cause
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    try:
        if path.suffix != ".safetensors":
            return {
                name: StoredTensor(path, name, tuple(tensor.shape), str(tensor.dtype))
                for name, tensor in _unpickle(path).items()
            }
        with safe_open(for_rust(path), "pt") as file:
            views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {
                name: StoredTensor(path, name, tuple(view.get_shape()), view.get_dtype())
                for name, view in views.items()
            }
    except (pickle.UnpicklingError, AttributeError) as cause:
        raise CheckpointError(
            f"{path} holds more than plain tensors, or is damaged, and redraft never runs code "
            "from a checkpoint. Save the weights as safetensors."
        ) from cause
    except (SafetensorError, RuntimeError, EOFError, OSError) as cause:
        raise CheckpointError(f"{path} is truncated or damaged. {_DOWNLOAD_AGAIN}") from cause


def _unpickle(path: Path) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
