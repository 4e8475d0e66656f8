"""What a recurrent layer stores for each request, and how an accepted path is folded into it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_ALIGNMENT = 64  # elements, so that every request's row starts at an address that TensorRT takes


@dataclass(frozen=True)
class StateSpec:
    """A step only reads the state, [B, heads, size]. It returns a record of each token,
    [T, heads, record size], and `keep` applies those of the accepted path. Both are fp32.

    For each head the state has a memory, [key size, values], and then the convolution's last
    inputs, [lags, channels]. A record has the node's key, what it writes under that key, each
    group's log-decay since before the root, and the node's input to the convolution.
    """

    heads: int  # of the keys
    groups: int  # the value heads that share each key head
    key_size: int
    value_size: int
    lags: int  # the earlier tokens that the convolution covers

    @property
    def values(self) -> int:
        """The width of the values that belong to one key head."""
        return self.groups * self.value_size

    @property
    def channels(self) -> int:
        """The convolution's channels for one key head: its query, its key and its values."""
        return 2 * self.key_size + self.values

    @property
    def size(self) -> int:
        """The elements in one head's state, padding included."""
        used = self.key_size * self.values + self.lags * self.channels
        return math.ceil(used / _ALIGNMENT) * _ALIGNMENT

    @property
    def record(self) -> list[int]:
        """The widths of a record's four fields."""
        return [self.key_size, self.values, self.groups, self.channels]

    def empty(self, like: Tensor, rows: int, capacity: int) -> Tensor:
        """States of zeros, on the device of `like`. Unlike a cache, they need no `capacity`."""
        return like.new_zeros(rows, self.heads, self.size, dtype=torch.float32)

    def parts(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the memory and of the convolution's last inputs."""
        leading_axes = state.shape[:-1]
        memory_size = self.key_size * self.values
        memory = state[..., :memory_size].view(*leading_axes, self.key_size, self.values)
        inputs = state[..., memory_size : memory_size + self.lags * self.channels]
        return memory, inputs.view(*leading_axes, self.lags, self.channels)

    def keep(self, states: Tensor, records: Tensor, lengths: Tensor) -> None:
        """Fold each request's accepted path into `states` [layers, B, heads, size], in place.

        `records` [layers, B, heads, P, record size] has those of the path's `lengths` [B] nodes,
        and then the last one again. For a path of no nodes, they must be zero.
        """
        memory, last_inputs = self.parts(states)
        keys, written, log_decay, inputs = records.split(self.record, dim=-1)

        # The old memory decays along the whole path, and each node's write along the rest of it.
        final_decay = log_decay[..., -1:, :]
        on_path = torch.arange(records.shape[3], device=lengths.device) < lengths[:, None]
        retained = (final_decay - log_decay).exp() * on_path[:, None, :, None]
        written = (written.unflatten(-1, (self.groups, -1)) * retained[..., None]).flatten(-2)
        memory.unflatten(-1, (self.groups, -1)).mul_(final_decay.exp()[..., None])
        for layer_memory, layer_keys, layer_written in zip(memory, keys, written, strict=True):
            matrices = layer_memory.view(-1, *layer_memory.shape[2:])
            matrices.baddbmm_(layer_keys.flatten(0, 1).mT, layer_written.flatten(0, 1))

        latest = lengths[:, None] + torch.arange(self.lags, device=lengths.device)
        last_inputs.copy_(_at_nodes(torch.cat([last_inputs, inputs], dim=-2), latest))


def _at_nodes(x: Tensor, nodes: Tensor) -> Tensor:
    """Gather each row's `nodes` [B, P] from x: [layers, B, heads, N, C] -> [..., P, C]."""
    return x.gather(3, nodes[:, None, :, None].expand(*x.shape[:3], -1, x.shape[4]))
