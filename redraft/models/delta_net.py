"""Gated DeltaNet, the recurrent layer of a hybrid, over a whole tree in one pass.

Along a text, a head's memory decays, and each token writes under its key the difference between its
value and what the memory has there. What a node writes therefore depends on what its ancestors
wrote, which is one triangular system with the ancestor mask in the place of a causal one.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redraft.models.forward_context import NODES_ALONE, ForwardContext
from redraft.models.indexing import count, quotient, rows_of, take
from redraft.models.layers import GateLinear, JoinedLinear
from redraft.models.norms import RMSNormSpec
from redraft.models.spec import ModuleSpec, Spec, per_rank
from redraft.models.states import StateSpec
from redraft.plugins import exporting
from redraft.plugins.ops.collectives import AllReduce

LONGEST_CHUNK = 128  # of a prompt. Solving the system costs the cube of this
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
        return StateSpec(
            heads=self.key_heads,
            groups=self.value_heads // self.key_heads,
            key_size=self.key_size,
            value_size=self.value_size,
            lags=self.kernel - 1,
        )

    def build(self, width: int) -> nn.Module:
        return DeltaNet(self, width)

    def split(self, ranks: int) -> "DeltaNetSpec":
        key_heads = per_rank(self.key_heads, ranks, "recurrent heads")
        return replace(self, key_heads=key_heads, value_heads=self.value_heads // ranks)


class DeltaNet(nn.Module):
    def __init__(self, spec: DeltaNetSpec, width: int) -> None:
        super().__init__()
        self.state = spec.cache
        self.key_width = spec.key_heads * spec.key_size
        self.value_width = self.state.heads * self.state.values
        self.channels = 2 * self.key_width + self.value_width  # the queries, keys and values

        self.norm = spec.norm.build(width)
        # It gives the convolution's channels, and then a gate on each value of the result.
        self.inputs = JoinedLinear(width, [self.channels, self.value_width], bias=False)
        self.inputs.segments = [self.key_width, self.key_width, self.value_width, self.value_width]
        # It gives each value head's strength of writing, and then its rate of decay.
        self.rates = GateLinear(width, [spec.value_heads, spec.value_heads], bias=False)
        self.convolution = nn.Parameter(torch.empty(self.channels, 1, spec.kernel))
        self.decay_bias = nn.Parameter(torch.empty(spec.value_heads))
        self.log_decay_rate = nn.Parameter(torch.empty(spec.value_heads))
        self.value_norm = RMSNormSpec(spec.eps).build(spec.value_size)
        self.result = nn.Linear(self.value_width, width, bias=False)
        self.all_reduce = AllReduce()

    def forward(self, x: Tensor, context: ForwardContext, cache: Tensor) -> tuple[Tensor, Tensor]:
        """Return x [T, H] with the layer's output added, and a record of each token.

        `cache` holds the recurrent state, and is only read. After the step, the runtime folds the
        accepted nodes' records into it.
        """
        state = self.state
        # Between the products, each request's tokens are padded to N nodes.
        packing = context.attention.packing
        cells = packing.grid.flatten()
        mask = packing.to_grid(context.attention.mask)[:, 0]  # [B, N, N], ancestors and itself
        normed = self.norm(x)
        batch, nodes = mask.shape[:2]
        depths = count(mask) - 1
        memory, last_inputs = state.parts(cache)

        def by_head(flat: Tensor, groups: int, size: int) -> Tensor:
            """Reshape each node's values to [B, heads, groups, N, size]."""
            return flat.reshape(batch, nodes, state.heads, groups, size).permute(0, 2, 3, 1, 4)

        inputs, gates = self.inputs(normed).split([self.channels, self.value_width], dim=1)
        inputs = rows_of(inputs, cells).float().view(batch, nodes, inputs.shape[1])
        convolved = self._convolve(inputs, last_inputs.transpose(1, 2).flatten(2), mask, depths)
        widths = [self.key_width, self.key_width, self.value_width]
        query, key, value = convolved.split(widths, dim=2)
        query = _l2_norm(by_head(query, 1, state.key_size))
        key = _l2_norm(by_head(key, 1, state.key_size))

        value_heads = state.heads * state.groups
        rates = rows_of(self.rates(normed), cells).float()
        strength, rate = rates.split([value_heads, value_heads], dim=1)
        log_decay = -self.log_decay_rate.float().exp() * _softplus(rate + self.decay_bias.float())
        grouped_shape = (*memory.shape[:3], state.groups, state.value_size)
        update = _delta_rule(
            query=query * state.key_size**-0.5,
            key=key,
            value=by_head(value, state.groups, state.value_size),
            strength=by_head(strength.sigmoid(), state.groups, 1),
            log_decay=by_head(log_decay, state.groups, 1),
            memory=memory.reshape(grouped_shape).transpose(2, 3),
            mask=mask[:, None, None],
            depths=depths,
        )
        read = self.value_norm(packing.from_grid(update.read.flatten(1, 2))).flatten(1)

        fields = (key, update.written, update.path_decay, by_head(inputs, 1, state.channels))
        records = torch.cat([field.transpose(2, 3).flatten(3) for field in fields], dim=3)
        gated = (read * F.silu(gates.float())).to(x.dtype)
        return x + self.all_reduce(self.result(gated)), packing.from_grid(records)

    def _convolve(
        self, inputs: Tensor, last_inputs: Tensor, mask: Tensor, depths: Tensor
    ) -> Tensor:
        """The causal convolution of `inputs` [B, N, C] along each node's path, and then SiLU.

        Above the root, a path goes on into `last_inputs` [B, lags, C].
        """
        lags = self.state.lags
        device = inputs.device
        # The depths that each node's kernel covers, [B, N, kernel]. Above the root they are < 0.
        covered = depths[:, :, None] + torch.arange(-lags, 1, device=device)
        is_covered = mask[:, :, None] & (depths[:, None, None] == covered[..., None])
        # One node has each depth, but in a row that only pads the batch all have the same one.
        ancestor = (is_covered.long() * torch.arange(mask.shape[1], device=device)).amax(-1)
        index = torch.where(covered < 0, covered, ancestor) + lags
        gathered = take(torch.cat([last_inputs, inputs], dim=1), index.flatten(1))
        weights = self.convolution[:, 0].float().transpose(0, 1)
        return F.silu((gathered.view(*index.shape, inputs.shape[2]) * weights).sum(2))


class _Update(NamedTuple):
    read: Tensor  # [B, heads, groups, N, value size], what each node's query reads
    written: Tensor  # the same shape, what each node writes under its key
    path_decay: Tensor  # [B, heads, groups, N, 1], the log-decay from before the root to the node


def _delta_rule(
    *,
    query: Tensor,  # [B, heads, 1, N, key size]
    key: Tensor,
    value: Tensor,  # [B, heads, groups, N, value size]
    strength: Tensor,  # [B, heads, groups, N, 1], the paper's beta
    log_decay: Tensor,  # the same shape, at each node alone
    memory: Tensor,  # [B, heads, groups, key size, value size], before the root
    mask: Tensor,  # [B, 1, 1, N, N]
    depths: Tensor,  # [B, N]
) -> _Update:
    """The gated delta rule at all the nodes at once."""
    path_decay = mask.float() @ log_decay
    # How much of what node j wrote is left at node i. It is 0 unless j is on i's path.
    retained = torch.where(mask, path_decay - path_decay.transpose(3, 4), -torch.inf).exp()
    overlaps = strength * (key @ key.transpose(3, 4)) * retained
    # What each node would write if its ancestors had written nothing.
    uncorrected = strength * (value - path_decay.exp() * (key @ memory))
    written = _inverse(overlaps, depths) @ uncorrected
    from_memory = path_decay.exp() * (query @ memory)
    from_path = ((query @ key.transpose(3, 4)) * retained) @ written
    return _Update(from_memory + from_path, written, path_decay)


def _inverse(overlaps: Tensor, depths: Tensor) -> Tensor:
    """The inverse of `overlaps` [..., N, N] with ones in the place of its diagonal.

    Neither back end has a solver, and a power series cancels badly when keys are alike. So runs of
    depths are inverted exactly, and joined in pairs until one run is left.
    """
    device = depths.device
    longest = depths.shape[1]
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


def _l2_norm(x: Tensor) -> Tensor:
    return x * ((x * x).sum(-1, keepdim=True) + _KEY_EPS).rsqrt()


def _softplus(x: Tensor) -> Tensor:
    """Softplus, in a form that cannot overflow on any back end."""
    return x.relu() + F.softplus(-x.abs())
