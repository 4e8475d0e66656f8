"""Gated DeltaNet, the recurrent layer of a hybrid, over a whole tree in one pass.

Along a text, a head's memory decays, and each token writes under its key the difference between its
value and what the memory has there. What a node writes therefore depends on what its ancestors
wrote, which is one triangular system with the ancestor mask in the place of a causal one.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redraft.models.indexing import count, quotient, take
from redraft.models.layers import GateLinear, JoinedLinear
from redraft.models.norms import RMSNormSpec
from redraft.models.spec import ModuleSpec, Spec, part_of
from redraft.models.states import StateSpec
from redraft.plugins import exporting
from redraft.plugins.collectives import AllReduce
from redraft.plugins.context import Context

LONGEST_CHUNK = 128  # of a prompt. Solving the system costs the cube of this
NODES_ALONE = 0  # as a window: the mask is the tree's own, [B, 1, N, N]
_KEY_EPS = 1e-6


@dataclass(frozen=True)
class DeltaNetSpec(Spec, kind="delta_net"):
    norm: ModuleSpec
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    kernel: int  # the tokens that the convolution covers
    eps: float
    window: ClassVar[int] = NODES_ALONE

    @property
    def cache(self) -> StateSpec:
        groups = self.value_heads // self.key_heads
        return StateSpec(self.key_heads, groups, self.key_size, self.value_size, self.kernel - 1)

    def build(self, width: int) -> nn.Module:
        return DeltaNet(self, width)

    def split(self, ranks: int) -> "DeltaNetSpec":
        key_heads = part_of(self.key_heads, ranks, "recurrent heads")
        return replace(self, key_heads=key_heads, value_heads=self.value_heads // ranks)


class DeltaNet(nn.Module):
    def __init__(self, spec: DeltaNetSpec, width: int) -> None:
        super().__init__()
        self.state = state = spec.cache
        channels, values = state.heads * state.channels, state.heads * state.values
        self.norm = spec.norm.build(width)
        self.inputs = JoinedLinear(width, [channels, values], bias=False)
        self.inputs.segments = [state.heads * state.key_size] * 2 + [values] * 2
        self.rates = GateLinear(width, [spec.value_heads] * 2, bias=False)
        self.convolution = nn.Parameter(torch.empty(channels, 1, spec.kernel))
        self.decay_bias = nn.Parameter(torch.empty(spec.value_heads))
        self.log_decay_rate = nn.Parameter(torch.empty(spec.value_heads))
        self.value_norm = RMSNormSpec(spec.eps).build(spec.value_size)
        self.result, self.total = nn.Linear(values, width, bias=False), AllReduce()

    def forward(
        self,
        x: Tensor,  # [B * N, H]
        cos: Tensor | None,
        sin: Tensor | None,
        context: Context,
        cache: Tensor,
        rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The new x, and the nodes' records. The state is only read."""
        own, mask, normed = self.state, context.mask[:, 0], self.norm(x)
        grid, depths = mask.shape[:2], count(mask) - 1
        memory, last_inputs = own.parts(cache)
        inputs, gates = self.inputs(normed).split(
            [own.heads * own.channels, own.heads * own.values], dim=1
        )
        inputs = inputs.float().view(*grid, inputs.shape[1])
        mixed = self._convolved(inputs, last_inputs.transpose(1, 2).flatten(2), mask, depths)

        def by_head(part: Tensor, *sizes: int) -> Tensor:
            """-> [B, heads, groups or 1, N, size]"""
            return part.reshape(*grid, own.heads, *sizes).permute(0, 2, 3, 1, 4)

        def by_node(part: Tensor) -> Tensor:
            return part.transpose(2, 3).flatten(3)

        keys = own.heads * own.key_size
        query, key, value = mixed.split([keys, keys, own.heads * own.values], dim=2)
        query, key = (_unit(by_head(part, 1, own.key_size)) for part in (query, key))
        strength, rate = self.rates(normed).float().split([own.heads * own.groups] * 2, dim=1)
        step = -self.log_decay_rate.float().exp() * _softplus(rate + self.decay_bias.float())
        read, written, decay = _delta_rule(
            *(query * own.key_size**-0.5, key, by_head(value, own.groups, own.value_size)),
            *(by_head(part, own.groups, 1) for part in (strength.sigmoid(), step)),
            memory=memory.reshape(*memory.shape[:3], own.groups, own.value_size).transpose(2, 3),
            mask=mask[:, None, None],
            depths=depths,
        )
        read = self.value_norm(read).permute(0, 3, 1, 2, 4).reshape(-1, own.heads * own.values)
        parts = (key, written, decay, by_head(inputs, 1, own.channels))
        records = torch.cat([by_node(part) for part in parts], dim=3)
        return x + self.total(self.result((read * F.silu(gates.float())).to(x.dtype))), records

    def _convolved(self, inputs: Tensor, last: Tensor, mask: Tensor, depths: Tensor) -> Tensor:
        """Over each node's ancestors and, above the root, the `last` inputs, [B, lags, C]."""
        lags, device = self.state.lags, inputs.device
        wanted = depths[:, :, None] + torch.arange(-lags, 1, device=device)  # [B, N, kernel]
        is_there = mask[:, :, None] & (depths[:, None, None] == wanted[..., None])
        ancestor = (is_there.long() * torch.arange(mask.shape[1], device=device)).sum(-1)
        index = torch.where(wanted < 0, wanted, ancestor) + lags
        seen = take(torch.cat([last, inputs], dim=1), index.flatten(1))
        weights = self.convolution[:, 0].float().transpose(0, 1)
        return F.silu((seen.view(*index.shape, inputs.shape[2]) * weights).sum(2))


def _delta_rule(
    *parts: Tensor, memory: Tensor, mask: Tensor, depths: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """What each node reads, what it writes, and the log-decay down to it."""
    query, key, value, strength, step = parts
    decay = mask.float() @ step
    between = torch.where(mask, decay - decay.transpose(3, 4), -torch.inf).exp()
    overlaps = strength * (key @ key.transpose(3, 4)) * between
    wanted = strength * (value - decay.exp() * (key @ memory))
    written = _inverse(overlaps, depths) @ wanted
    read = decay.exp() * (query @ memory) + ((query @ key.transpose(3, 4)) * between) @ written
    return read, written, decay


def _inverse(overlaps: Tensor, depths: Tensor) -> Tensor:
    """Of the identity plus what `overlaps` has off its diagonal.

    Neither back end has a solver, and a power series cancels badly when keys are alike. So runs of
    depths are inverted exactly, and joined in pairs until one run is left.
    """
    longest, device = depths.shape[1], depths.device
    if exporting() or (torch.compiler.is_compiling() and longest > 1):
        longest = LONGEST_CHUNK  # or each length would be compiled anew
    node = torch.arange(depths.shape[1], device=device)
    levels = max((longest - 1).bit_length(), 1)
    runs = quotient(depths[..., None], 2 ** torch.arange(levels + 1, device=device))
    # The level at which two nodes' runs are joined, counted from 1.
    joined_at = count(runs[:, :, None] != runs[:, None])[:, None, None]
    inverse = (node[:, None] == node).float() - torch.where(joined_at == 1, overlaps, 0.0)
    for level in range(2, levels + 1):
        inverse = inverse - inverse @ torch.where(joined_at == level, overlaps, 0.0) @ inverse
    return inverse


def _unit(x: Tensor) -> Tensor:
    return x * ((x * x).sum(-1, keepdim=True) + _KEY_EPS).rsqrt()


def _softplus(x: Tensor) -> Tensor:
    """In a form that cannot overflow on any back end."""
    return x.relu() + F.softplus(-x.abs())
