"""The shape of one call of the engine, and the padding that keeps a GPU's shapes few."""

from bisect import bisect_left
from functools import lru_cache
from typing import Literal, NamedTuple

from torch import Tensor

from redraft.format.manifest import Manifest
from redraft.format.tensors import Signature
from redraft.runtime.worker.device import Device

Kind = Literal[
    "prefill",  # a chunk of one request's tokens
    "score",  # the same, with the logits and the layers' states of every token
    "decode",  # each row's tree
    "draft",  # a few tokens in each row, with the skippable sublayers off
]


class Stages(NamedTuple):
    """How many rows each optional stage runs over, under the name of the input that lists them."""

    control_rows: int = 0
    sample_rows: int = 0
    top_k_rows: int = 0
    top_p_rows: int = 0
    logprob_rows: int = 0
    mask_rows: int = 0
    draft_rows: int = 0
    chain_rows: int = 0


class Shape(NamedTuple):
    """All that decides the shapes and the addresses of a call's tensors."""

    kind: Kind
    first_row: int
    batch: int
    nodes: int
    context: int
    stages: Stages

    @property
    def repeats(self) -> bool:
        """Whether calls of this kind come often enough with one shape to be worth a CUDA graph."""
        return self.kind in ("decode", "draft")

    @property
    def context_load(self) -> float:
        """The keys and values that it reads, as a share of the weights, for an 8B model."""
        return self.batch * self.context / 2**17

    def covers(self, other: "Shape") -> bool:
        """Whether the other's call, with more padding, can run in this shape."""
        return (
            (self.kind, self.nodes) == (other.kind, other.nodes)
            and self.batch >= other.batch
            and self.context >= other.context
            and all(ours or not its for ours, its in zip(self.stages, other.stages, strict=True))
        )

    def profile(self, signature: Signature) -> str:
        if not self.repeats:
            return "prompt"
        # Nearer, as a ratio, to a full batch than to one request.
        if (
            "batch" in signature.profiles
            and self.batch**2 > signature.profiles["batch"]["batch"].max
        ):
            return "batch"
        return "plain" if self.nodes == 1 and "plain" in signature.profiles else "generation"


class Bindings(dict[str, Tensor]):
    """Every input and output of a call, by name."""

    def __init__(self, shape: Shape, tensors: dict[str, Tensor]) -> None:
        super().__init__(tensors)
        self.shape = shape


class Padding:
    """A CPU pays for every padded row, so its shapes are exact. A GPU pays more for a shape that
    has no CUDA graph, so there sizes are rounded up, and a stage runs over all rows or none."""

    def __init__(self, manifest: Manifest, device: Device) -> None:
        self._signature, self._block_size = manifest.signature, manifest.block_size
        self.exact = not device.asynchronous
        self.empty_stages = True  # False where the back end cannot run a stage over no rows
        self._present = [name in self._signature.tensors for name in Stages._fields]
        most_rows, most_nodes = manifest.max_batch_size, manifest.max_nodes
        capacity = self._signature.largest["context"]
        if self.exact:
            self.batches, self.tree_sizes = [*range(1, most_rows + 1)], [*range(1, most_nodes + 1)]
            self.contexts = [*range(self._block_size, capacity + 1, self._block_size)]
        else:
            self.batches, self.tree_sizes = _ladder(1, most_rows), powers_of_two(most_nodes)
            self.contexts = _ladder(max(device.least_context, self._block_size), capacity)

    def pad(self, shape: Shape) -> Shape:
        """`shape.context` is the longest row's cached tokens, without the nodes."""
        kind, first_row, batch, nodes, cached, stages = shape
        if shape.repeats:
            batch, nodes = round_up(batch, self.batches), round_up(nodes, self.tree_sizes)
        if not self.empty_stages:
            stages = self.every_stage(batch)
        elif not self.exact:
            stages = _over_all_or_none(stages, batch)
        return Shape(kind, first_row, batch, nodes, round_up(cached + nodes, self.contexts), stages)

    def every_stage(self, batch: int) -> Stages:
        return Stages._make([batch * present for present in self._present])

    def axes(self, shape: Shape) -> dict[str, int]:
        """The size of each of the signature's named axes."""
        specs, least = self._signature.tensors, int(not self.empty_stages)
        stages = shape.stages._asdict().items()
        skips = shape.kind == "draft" and self.empty_stages
        profile = self._signature.profiles[shape.profile(self._signature)]
        queries = {}
        if "padded_nodes" in profile:  # a plan that reads its cache in place
            queries["padded_nodes"] = max(shape.nodes, profile["padded_nodes"].min)
            queries["packed_nodes"] = shape.batch * max(shape.nodes, profile["packed_nodes"].min)
        return {
            **queries,
            "batch": shape.batch,
            "width": profile["width"].max,
            "nodes": shape.nodes,
            "scored": shape.nodes if shape.kind in ("decode", "score") else 1,
            "context": shape.context,
            "blocks": shape.context // self._block_size,
            "unskipped": 0 if skips else shape.batch * shape.nodes,
            "watched": shape.nodes if shape.kind == "score" else least,
            **{str(specs[name].axes[0]): count for name, count in stages if name in specs},
        }


@lru_cache(maxsize=1024)
def _over_all_or_none(stages: Stages, batch: int) -> Stages:
    return Stages._make([count and batch for count in stages])


def round_up(size: int, sizes: list[int]) -> int:
    """To the next of `sizes`, which are in order. Beyond them, the last."""
    return sizes[min(bisect_left(sizes, size), len(sizes) - 1)]


def powers_of_two(most: int) -> list[int]:
    return [*(1 << i for i in range((most - 1).bit_length())), most]


def _ladder(least: int, most: int) -> list[int]:
    """`least` times 1, 2, 3, 4, 6, 8, 12 and so on. The steps between halve the padding."""
    rungs = {least * step * power for power in powers_of_two(most)[:-1] for step in (1, 3)}
    return [*sorted(size for size in rungs if size < most), most]
