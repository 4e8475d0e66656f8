"""A checkpoint's weight files, read one tensor at a time."""

import glob
import pickle
import zipfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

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
_SAFETENSORS_FLOATS = ("F16", "BF16", "F32", "F64")
_TORCH_FLOATS = ("torch.float16", "torch.bfloat16", "torch.float32", "torch.float64")
_FLOATS = {*_SAFETENSORS_FLOATS, *_TORCH_FLOATS}
_LONGEST_NAME = 255  # of a file, in bytes
_DOWNLOAD_AGAIN = "Download or save the checkpoint again."


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor is, and what its file's header says of it."""

    path: Path
    key: str  # its name in that file
    shape: tuple[int, ...]
    dtype: str
    cut: Callable[[Tensor], Tensor] | None = None  # takes it out of a larger stored tensor


class TensorFiles:
    """Lists the tensors of a folder's weight files in `stored`, and reads each on demand."""

    def __init__(
        self,
        source: Source,
        rename: Callable[[str], str | None] = str,
        entry_points: tuple[str, ...] = _ENTRY_POINTS,
    ) -> None:
        """Open the first of `entry_points` that the source has, downloading it if need be.

        `rename` gives each tensor the name to go by, or None to leave it out.
        """
        self._origin = source.name
        self.stored: dict[str, StoredTensor] = {}
        self._open = lru_cache(maxsize=2)(_open_safetensors)
        # Experts are cut in turn from two stacked tensors: their codes and their scales.
        self._read_to_cut = lru_cache(maxsize=2)(self.read_whole)
        files = _weight_files(source, entry_points)
        self._stamps = {path: stamp(path) for path in files}
        for path, indexed_keys in files.items():
            for key, tensor in _list_tensors(path).items():
                if indexed_keys is not None and key not in indexed_keys:
                    continue
                name = rename(key)
                if name is None:
                    continue
                first = self.stored.setdefault(name, tensor)
                if first.key != key:
                    raise CheckpointError(
                        f"{source.name} holds both {first.key} and {key}, which name one weight. "
                        f"{_DOWNLOAD_AGAIN}"
                    )

    def read(self, name: str) -> Tensor:
        stored = self.stored[name]
        if stored.cut is None:
            return self.read_whole(stored.path, stored.key)
        whole = self._read_to_cut(stored.path, stored.key)
        return stored.cut(whole).clone(memory_format=torch.contiguous_format)

    def forget(self) -> None:
        """Free what was kept to make the next reads quick."""
        self._read_to_cut.cache_clear()
        self._open.cache_clear()

    def read_whole(self, path: Path, key: str) -> Tensor:
        """Read a tensor by its name in the file, and refuse it if the file has changed."""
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
        """Require the `expected` tensors, as floats of those shapes.

        Refuse any further tensor, unless it is among `others`, or its name has an `ignored` ending.
        """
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
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes the file private


def _weight_files(source: Source, entry_points: tuple[str, ...]) -> Mapping[Path, set[str] | None]:
    """Fetch the files to read. Each comes with the keys that an index gives it, or None for all."""
    for name in entry_points:
        path = source.folder / name
        if not path.exists():
            source.fetch([name])
        if not path.exists() and not path.is_symlink():  # a broken link is reported when it is read
            continue
        if path.suffix != ".json":
            return {path: None}
        shards = _read_index(path)
        absent = [glob.escape(shard.name) for shard in shards if not shard.exists()]
        if absent:
            source.fetch(absent)
        if not all(shard.exists() for shard in shards):
            source.check_hub()
        return shards
    source.check_hub()
    raise CheckpointError(
        f"{source.name} has no weights: expected one of {', '.join(entry_points)}. "
        "Save it with save_pretrained."
    )


def _read_index(path: Path) -> dict[Path, set[str]]:
    """Return the shards that an index names, each with the keys of its tensors."""
    weight_map = read_object(path, CheckpointError, _DOWNLOAD_AGAIN).get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f"{path} has no weight_map. {_DOWNLOAD_AGAIN}")
    shards: dict[Path, set[str]] = {}
    for key, shard in weight_map.items():
        if not _is_file_name(shard):
            raise CheckpointError(
                f"{path} puts {key} in {shard!r}, outside its folder. {_DOWNLOAD_AGAIN}"
            )
        shards.setdefault(path.parent / shard, set()).add(key)
    return shards


def _is_file_name(name: object) -> bool:
    """Whether this is a valid name for a file, with no folder in it."""
    if not isinstance(name, str) or Path(name).name != name:
        return False
    return name.isprintable() and 0 < len(name.encode()) <= _LONGEST_NAME


def _open_safetensors(path: Path) -> Any:
    # The file is not mapped, or a tensor would change if the file were saved again.
    return safe_open(for_rust(path), "pt", backend="pread")


def _list_tensors(path: Path) -> dict[str, StoredTensor]:
    """Describe a file's tensors, without loading their values."""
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
