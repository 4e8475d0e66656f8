"""The shape of one call of the engine, and the padding that keeps a GPU's shapes few."""

from bisect import bisect_left
from functools import lru_cache
from typing import Literal, NamedTuple

from torch import Tensor

from redraft.format.manifest import Manifest
from redraft.format.tensors import Signature
from redraft.runtime.worker.device import Device

Kind = Literal[
    "prefill",  # reads a chunk of one request's tokens
    "score",  # does the same, and gives the logits and the layers' states of every token
    "decode",  # verifies each row's tree
    "draft",  # reads a few tokens in each row, with the skippable sublayers off
]

# In an 8B model, the keys and values of this many tokens are about as large as the weights.
_TOKENS_AS_LARGE_AS_WEIGHTS = 2**17


class Stages(NamedTuple):
    """How many rows each optional stage runs over, under the name of the input that lists them."""

    control_rows: int = 0  # penalties, biases and min_tokens
    sample_rows: int = 0
    top_k_rows: int = 0
    top_p_rows: int = 0
    logprob_rows: int = 0
    mask_rows: int = 0  # a constraint's token masks
    draft_rows: int = 0  # the graph's own drafter
    chain_rows: int = 0  # merging the host's drafts into the tree


class Shape(NamedTuple):
    """All that decides the shapes and the addresses of a call's tensors."""

    kind: Kind
    first_row: int  # the call runs over `batch` rows of the cache, from this one on
    batch: int
    nodes: int  # in each row
    context: int  # how many cache slots of each row attention reads
    stages: Stages

    @property
    def repeats(self) -> bool:
        """Whether calls of this kind come often enough with one shape to be worth a CUDA graph."""
        return self.kind in ("decode", "draft")

    @property
    def context_load(self) -> float:
        """The keys and values that the call reads, as a share of an 8B model's weights."""
        return self.batch * self.context / _TOKENS_AS_LARGE_AS_WEIGHTS

    def covers(self, other: "Shape") -> bool:
        """Whether a call of the other shape can be padded to this one."""
        return (
            self.kind == other.kind
            and self.nodes == other.nodes
            and self.batch >= other.batch
            and self.context >= other.context
            and all(rows for rows, needed in zip(self.stages, other.stages, strict=True) if needed)
        )

    def profile(self, signature: Signature) -> str:
        """Return the name of the optimisation profile whose kernels suit this call."""
        if not self.repeats:
            return "prompt"
        profiles = signature.profiles
        # It is chosen when the batch is nearer, as a ratio, to a full one than to one request.
        if "batch" in profiles and self.batch**2 > profiles["batch"]["batch"].max:
            return "batch"
        if self.nodes == 1 and "plain" in profiles:
            return "plain"
        return "generation"


class Bindings(dict[str, Tensor]):
    """Every input and output of a call, by name."""

    def __init__(self, shape: Shape, tensors: dict[str, Tensor]) -> None:
        super().__init__(tensors)
        self.shape = shape


class Padding:
    """The sizes that a call may have on one device.

    A CPU pays for every padded row, so its shapes are exact. A GPU pays more for a shape that has
    no CUDA graph, so there sizes are rounded up, and a stage runs over all rows or none.
    """

    def __init__(self, manifest: Manifest, device: Device) -> None:
        self._signature = manifest.signature
        self._block_size = manifest.block_size
        self._has_stage = [name in self._signature.tensors for name in Stages._fields]
        self.exact = not device.asynchronous
        self.empty_stages = True  # False where the back end cannot run a stage over no rows
        capacity = self._signature.largest["context"]
        if self.exact:
            self.batches = list(range(1, manifest.max_batch_size + 1))
            self.tree_sizes = list(range(1, manifest.max_nodes + 1))
            self.contexts = list(range(self._block_size, capacity + 1, self._block_size))
        else:
            self.batches = _buckets(1, manifest.max_batch_size)
            self.tree_sizes = powers_of_two(manifest.max_nodes)
            self.contexts = _buckets(max(device.least_context, self._block_size), capacity)

    def pad(self, shape: Shape) -> Shape:
        """Round a call's sizes up to those that this device runs.

        The context that comes in counts only the longest row's cached tokens. The one that is
        returned has room for the nodes too.
        """
        kind, first_row, batch, nodes, cached, stages = shape
        if shape.repeats:
            batch = round_up(batch, self.batches)
            nodes = round_up(nodes, self.tree_sizes)
        if not self.empty_stages:
            stages = self.every_stage(batch)
        elif not self.exact:
            stages = _over_all_rows_or_none(stages, batch)
        context = round_up(cached + nodes, self.contexts)
        return Shape(kind, first_row, batch, nodes, context, stages)

    def every_stage(self, batch: int) -> Stages:
        """Return each stage that the engine has, over all `batch` rows."""
        return Stages._make([batch if has_stage else 0 for has_stage in self._has_stage])

    def axes(self, shape: Shape) -> dict[str, int]:
        """Return the size of each of the signature's dynamic axes in a call of this shape."""
        profile = self._signature.profiles[shape.profile(self._signature)]
        axes = {}
        if "padded_nodes" in profile:  # a plan that reads its cache in place
            axes["padded_nodes"] = max(shape.nodes, profile["padded_nodes"].min)
            axes["packed_nodes"] = shape.batch * max(shape.nodes, profile["packed_nodes"].min)
        axes["batch"] = shape.batch
        axes["width"] = profile["width"].max
        axes["nodes"] = shape.nodes
        # The nodes of a row that reach the LM head.
        axes["scored"] = shape.nodes if shape.kind in ("decode", "score") else 1
        axes["context"] = shape.context
        axes["blocks"] = shape.context // self._block_size
        # The nodes that run through the skippable sublayers.
        skips_sublayers = shape.kind == "draft" and self.empty_stages
        axes["unskipped"] = 0 if skips_sublayers else shape.batch * shape.nodes
        # The nodes whose hidden states are returned from every layer.
        if shape.kind == "score":
            axes["watched"] = shape.nodes
        else:
            axes["watched"] = 0 if self.empty_stages else 1
        specs = self._signature.tensors
        for name, rows in shape.stages._asdict().items():
            if name in specs:
                axes[str(specs[name].axes[0])] = rows
        return axes


@lru_cache(maxsize=1024)
def _over_all_rows_or_none(stages: Stages, batch: int) -> Stages:
    return Stages._make([batch if rows else 0 for rows in stages])


def round_up(size: int, sizes: list[int]) -> int:
    """Return the first of the sorted `sizes` that is at least `size`, or else the last."""
    return sizes[min(bisect_left(sizes, size), len(sizes) - 1)]


def powers_of_two(most: int) -> list[int]:
    """Return the powers of two below `most`, and then `most`: 12 gives 1, 2, 4, 8, 12."""
    below = [2**exponent for exponent in range((most - 1).bit_length())]
    return [*below, most]


def _buckets(least: int, most: int) -> list[int]:
    """Return `least` times 1, 2, 3, 4, 6, 8, 12 and so on, up to and including `most`.

    The sizes between the powers of two halve the padding.
    """
    sizes = set()
    for power in powers_of_two(most)[:-1]:
        sizes.add(least * power)
        sizes.add(least * power * 3)
    below = sorted(size for size in sizes if size < most)
    return [*below, most]
