"""The shape of one call of the engine, and the padding that keeps a GPU's shapes few."""

from bisect import bisect_left
from functools import lru_cache
from typing import Literal, NamedTuple

from torch import Tensor

from redraft.format.manifest import Manifest
from redraft.runtime.worker.device import Device

Kind = Literal[
    "step",  # reads chunks of prompts, and verifies trees
    "score",  # reads one request's chunk, and gives the logits and layers' states of every token
    "draft",  # reads a few tokens in each row, with the skippable sublayers off
]

# In an 8B model, the keys and values of this many tokens are about as large as the weights.
_TOKENS_AS_LARGE_AS_WEIGHTS = 2**17
_TOKEN_TILE = 64  # a GPU multiplies about so many rows at a time, so T is padded to multiples of it
_MOST_TILED_TOKENS = 512  # beyond this, the sizes of T lie further apart


class Stages(NamedTuple):
    """How many rows each optional stage runs over, under the name of the input that lists them."""

    # The sampler's stages run over tokens that have logits.
    control_rows: int = 0  # penalties, biases and min_tokens
    sample_rows: int = 0
    top_k_rows: int = 0
    top_p_rows: int = 0
    mask_rows: int = 0  # a constraint's token masks
    # The others run over requests.
    logprob_rows: int = 0
    draft_rows: int = 0  # the graph's own drafter
    noise_rows: int = 0  # showing it the noise of the coming draws
    chain_rows: int = 0  # merging the host's drafts into the tree


SAMPLER_STAGES = Stages._fields[:5]


class Shape(NamedTuple):
    """All that decides the shapes and the addresses of a call's tensors."""

    kind: Kind
    first_row: int  # the call runs over `batch` rows of the cache, from this one on
    batch: int
    tokens: int  # of all the rows together
    width: int  # the most tokens in one row
    nodes: int  # the most in one tree
    scored: int  # the tokens that get logits
    context: int  # how many cache slots of each row attention reads
    stages: Stages
    profile: str = ""  # the optimisation profile whose kernels suit it, once it is padded
    repeats: bool = False  # whether such calls come often enough to be worth a CUDA graph

    def covers(self, other: "Shape") -> bool:
        """Whether a call of the other shape can be padded to this one."""
        return (
            self.kind == other.kind
            and self.first_row == other.first_row
            and self.batch >= other.batch
            and self.tokens >= other.tokens
            and self.width >= other.width
            and self.nodes >= other.nodes
            and self.scored >= other.scored
            and self.context >= other.context
            and all(rows for rows, needed in zip(self.stages, other.stages, strict=True) if needed)
        )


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

    def __init__(self, manifest: Manifest, device: Device, skips_padding: bool = True) -> None:
        """`skips_padding` is the executor's."""
        signature = manifest.signature
        self._profiles = signature.profiles
        self._block_size = manifest.block_size
        specs = signature.tensors
        self._stage_axes = {
            name: str(specs[name].axes[0]) for name in Stages._fields if name in specs
        }
        self.max_batch_size = manifest.max_batch_size
        self.max_nodes = manifest.max_nodes
        self.prompt_chunk = manifest.prompt_chunk
        self.exact = not device.asynchronous
        self.empty_stages = True  # False where the back end cannot run a stage over no rows
        capacity = signature.largest["context"]
        most_tokens = self.max_batch_size * self.max_nodes + self.prompt_chunk
        if self.exact:
            self.batches = list(range(1, self.max_batch_size + 1))
            self.token_counts = list(range(1, most_tokens + 1))
            self.contexts = list(range(self._block_size, capacity + 1, self._block_size))
        else:
            self.batches = _buckets(1, self.max_batch_size)
            self.token_counts = _token_buckets(most_tokens)
            self.contexts = _buckets(max(device.least_context, self._block_size), capacity)
        # The most tokens of one prompt in a call of several rows.
        self.shared_chunk = _shared_chunk(manifest, skips_padding)

    def pad(self, shape: Shape) -> Shape:
        """Round a call's sizes up to those that this device runs, and choose its profile."""
        kind, first_row, batch, tokens, width, nodes, scored, context, stages, _, _ = shape
        repeats = not self.exact and kind != "score" and first_row == 0
        if repeats:
            batch = round_up(batch, self.batches)
            tokens, width, nodes = self._padded_sizes(batch, tokens, width)
            scored = min(tokens, batch * nodes) if scored else 0
        if not self.empty_stages:
            scored = max(scored, 1)
            stages = self.every_stage(batch, scored)
        elif not self.exact:
            stages = over_all_rows_or_none(stages, batch, scored)
        if kind == "score" or (batch == 1 and width > self.max_nodes):
            profile = "prompt"
        else:
            profile = self._batch_profile(batch, width)
        context = round_up(context, self.contexts)
        sizes = (batch, tokens, width, max(nodes, 1), scored, context)
        return Shape(kind, first_row, *sizes, stages, profile, repeats)

    def every_stage(self, batch: int, scored: int) -> Stages:
        """Return each stage that the engine has, over all of its rows."""
        stages = Stages(**dict.fromkeys(self._stage_axes, 1))
        return over_all_rows_or_none(stages, batch, scored)

    def axes(self, shape: Shape) -> dict[str, int]:
        """Return the size of each of the signature's dynamic axes in a call of this shape."""
        skips_sublayers = shape.kind == "draft" and self.empty_stages
        watched = 0 if self.empty_stages else 1
        axes = {
            "batch": shape.batch,
            "tokens": shape.tokens,
            "width": shape.width,
            "nodes": shape.nodes,
            "scored": shape.scored,
            "context": shape.context,
            "blocks": shape.context // self._block_size,
            "unskipped": 0 if skips_sublayers else shape.tokens,
            "watched": shape.tokens if shape.kind == "score" else watched,
        }
        for name, axis in self._stage_axes.items():
            axes[axis] = getattr(shape.stages, name)
        profile = self._profiles[shape.profile]
        if "padded_width" in profile:  # a plan that reads its cache in place
            gap = profile["spread_tokens"].min - 1  # the queries that follow each row's tokens
            axes["padded_width"] = max(shape.width, profile["padded_width"].min)
            axes["spread_tokens"] = shape.tokens + shape.batch * gap
        return axes

    def _padded_sizes(self, batch: int, tokens: int, width: int) -> tuple[int, int, int]:
        """Return the padded tokens, width and nodes. The last two follow from the first, and from
        whether the call is plain decoding, has trees, or has a longer chunk."""
        if width == 1:
            return batch, 1, 1
        tokens = round_up(tokens, self.token_counts)
        if width <= self.max_nodes:
            width = min(tokens, self.max_nodes)
            return min(tokens, batch * width), width, width
        if batch == 1:
            tokens = min(tokens, self.prompt_chunk)
            return tokens, tokens, 1
        return tokens, min(tokens, self.shared_chunk), self.max_nodes

    def _batch_profile(self, batch: int, width: int) -> str:
        # "batch" is chosen when the batch is nearer, as a ratio, to a full one than to one request.
        is_large = batch**2 > self.max_batch_size or width > self.max_nodes
        if is_large and "batch" in self._profiles:
            return "batch"
        if width == 1 and "plain" in self._profiles:
            return "plain"
        return "generation"


def _shared_chunk(manifest: Manifest, skips_padding: bool) -> int:
    profiles = manifest.signature.profiles
    if "batch" not in profiles or not manifest.is_packed:
        return 0
    widest = profiles["batch"]["width"].max
    if skips_padding and not manifest.is_hybrid:
        return widest
    # Every row then pays for the widest, so together they may be only as large as one chunk.
    return min(max(manifest.prompt_chunk // manifest.max_batch_size, manifest.max_nodes), widest)


@lru_cache(maxsize=1024)
def over_all_rows_or_none(stages: Stages, batch: int, scored: int) -> Stages:
    """Pad each stage that runs: the sampler's to `scored` rows, and the others to `batch`."""
    padded = {}
    for name, rows in stages._asdict().items():
        if rows:
            padded[name] = scored if name in SAMPLER_STAGES else batch
    return Stages(**padded)


def context_load(batch: int, context: int) -> float:
    """The keys and values that a call reads, as a share of an 8B model's weights."""
    return batch * context / _TOKENS_AS_LARGE_AS_WEIGHTS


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


def _token_buckets(most: int) -> list[int]:
    """Return the powers of two up to a tile, then whole tiles, and last `most`."""
    tiled = range(_TOKEN_TILE, _MOST_TILED_TOKENS, _TOKEN_TILE)
    sizes = {*powers_of_two(_TOKEN_TILE), *tiled, *_buckets(_MOST_TILED_TOKENS // 2, most)}
    below = sorted(size for size in sizes if size < most)
    return [*below, most]
