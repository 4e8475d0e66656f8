"""Streams of named weights, and loading them into a module."""

from collections.abc import Iterable
from typing import TypeVar

from torch import Tensor, nn

Weights = Iterable[tuple[str, Tensor]]
ModuleT = TypeVar("ModuleT", bound=nn.Module)


def fill(module: ModuleT, weights: Weights) -> ModuleT:
    """Give a module made on the meta device all of its weights, and freeze it."""
    module.requires_grad_(False).load_state_dict(dict(weights), assign=True)
    return module.eval()
