"""Showing a table that holds every layer's embeddings as one table for each layer."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from redraft.checkpoints.tensor_files import StoredTensor

_TABLE = "model.embed_tokens_per_layer"


def with_a_table_for_each_layer(
    stored: dict[str, StoredTensor], layers: int
) -> dict[str, StoredTensor]:
    """Replace embed_tokens_per_layer.weight with embed_tokens_per_layer.0.weight and the rest.

    Nothing is read: each new entry knows which columns to cut out of the whole table.
    """
    tensors = dict(stored)
    whole = tensors.get(f"{_TABLE}.weight")
    if whole is None or len(whole.shape) != 2 or whole.shape[1] % layers:
        return tensors  # checking the files will then say what is wrong
    del tensors[f"{_TABLE}.weight"]
    rows, columns = whole.shape
    size = columns // layers
    for layer in range(layers):
        cut = partial(_columns, start=layer * size, size=size)
        tensors[f"{_TABLE}.{layer}.weight"] = replace(whole, shape=(rows, size), cut=cut)
    return tensors


def _columns(table: Tensor, *, start: int, size: int) -> Tensor:
    return table[:, start : start + size]
