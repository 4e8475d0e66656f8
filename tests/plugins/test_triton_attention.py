"""The Triton kernel against the reference: on a GPU, or else under Triton's interpreter."""

import pytest
import torch

from redraft.plugins.context import AttentionContext, Packing
from redraft.plugins.ops import int8_cache
from redraft.plugins.ops.attention import attend_to_cache

triton_attention = pytest.importorskip("redraft.plugins.triton.attention")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BLOCK = 16


CASES = {
    "one node": {"lengths": [37], "nodes": 1},
    "an empty cache": {"lengths": [0], "nodes": 5},
    "ragged lengths, off the tile and the block": {"lengths": [0, 63, 64, 65, 201], "nodes": 3},
    "a chunk, an empty row and two trees": {"lengths": [20, 9, 70, 3], "nodes": [45, 0, 1, 6]},
    "tokens that pad the call": {"lengths": [20, 70], "nodes": [3, 2], "padding": 3},
    "a full tree": {"lengths": [130, 17], "nodes": 32},
    "a window": {"lengths": [150, 3], "nodes": 7, "window": 40},
    "a window inside the tree": {"lengths": [70], "nodes": 9, "window": 2},
    "no groups, and an odd head size": {"lengths": [33], "nodes": 4, "heads": 2, "size": 20},
    "several tiles in a split": {"lengths": [300, 90], "nodes": 2, "programs": 8},
    "one split": {"lengths": [100, 9], "nodes": 2, "programs": 1},
    "fp16": {"lengths": [100, 5], "nodes": 8, "dtype": torch.float16, "size": 64},
}


def random_tree_mask(length, nodes, window, width, rng):
    """What each node sees of `length` cached tokens and of a random tree: [nodes, 1, width]."""
    tree = torch.eye(nodes, dtype=torch.bool)
    for node in range(1, nodes):
        tree[node] |= tree[int(torch.randint(node, (), generator=rng))]
    positions = length + tree.sum(1) - 1
    distance = positions[:, None] - torch.cat([torch.arange(length), positions])
    seen = torch.cat([torch.ones(nodes, length, dtype=torch.bool), tree], dim=1)
    mask = torch.zeros(nodes, 1, width, dtype=torch.bool)
    mask[:, 0, : length + nodes] = seen & (distance < (window or width))
    return mask


def problem(lengths, nodes, paged, window=None, heads=6, size=32, dtype=torch.float32, padding=0):
    rng = torch.Generator().manual_seed(0)
    batch = len(lengths)
    sizes = torch.tensor(nodes).expand(batch).contiguous()
    width = (max(lengths) + int(sizes.max())) // BLOCK * BLOCK + 2 * BLOCK
    rows_and_sizes = zip(lengths, sizes.tolist(), strict=True)
    mask = torch.cat([random_tree_mask(*each, window, width, rng) for each in rows_and_sizes])
    query = torch.randn(len(mask), heads, size, generator=rng)
    rows = torch.arange(batch).repeat_interleave(sizes)
    tokens = torch.arange(len(rows) + padding).clamp(max=len(rows) - 1)
    packing = Packing.of(sizes.cumsum(0) - sizes, sizes, rows[tokens], torch.arange(sizes.max()))

    slots = torch.randperm(batch * width, generator=rng).view(batch, -1) if paged else None
    shape = (1, 4, batch * width, size) if paged else (batch, 4, width + 7, size)
    context = AttentionContext(
        Packing(*(part.to(DEVICE) for part in packing)),
        lengths=torch.tensor(lengths, device=DEVICE),
        mask=mask[tokens].to(DEVICE),
        slots=slots.to(DEVICE) if paged else None,
        window=window,
    )
    cache = torch.randn(shape, generator=rng)
    return query[tokens].to(DEVICE, dtype), cache.to(DEVICE, dtype), context


def poison_what_is_not_live(cache, context):
    for row, length in enumerate(context.lengths.tolist()):
        first = length + 1 - (context.window or length + 1)
        end = length + context.packing.sizes[row]
        dead = [p for p in range(context.mask.shape[2]) if not first <= p < end]
        if context.slots is None:
            cache[row, :, dead] = torch.nan
        else:
            cache[0, :, context.slots[row, dead]] = torch.nan


# The kind of cache changes only how a slot is found, so the other cases need not run on both.
LINEAR_CASES = [
    "an empty cache",
    "ragged lengths, off the tile and the block",
    "a window",
    "one split",
]


@pytest.mark.parametrize(
    ("case", "kind"),
    [(case, "paged") for case in CASES] + [(case, "linear") for case in LINEAR_CASES],
)
def test_it_matches_the_reference_and_reads_the_live_context_alone(case, kind, monkeypatch):
    sizes = dict(CASES[case])
    monkeypatch.setattr(triton_attention, "_PROGRAMS", sizes.pop("programs", 256))
    query, cache, context = problem(paged=kind == "paged", **sizes)
    expected = attend_to_cache(query.float(), cache.float(), context)
    poison_what_is_not_live(cache, context)
    found = triton_attention.attend_to_cache(query, cache, context)
    tolerance = 1e-5 if query.dtype == torch.float32 else 2e-3
    torch.testing.assert_close(found.float(), expected, atol=tolerance, rtol=0)


def test_a_sink_takes_its_share():
    query, cache, context = problem([70, 3], nodes=5, paged=False)
    sinks = torch.linspace(-3, 8, 6, device=DEVICE)
    expected = attend_to_cache(query, cache, context, sinks=sinks)
    assert (expected - attend_to_cache(query, cache, context)).abs().max() > 0.1
    torch.testing.assert_close(
        triton_attention.attend_to_cache(query, cache, context, sinks=sinks), expected
    )


def test_scores_are_capped():
    query, cache, context = problem([70, 3], nodes=5, paged=False)
    expected = attend_to_cache(query, cache, context, soft_cap=1.5)
    assert (expected - attend_to_cache(query, cache, context)).abs().max() > 0.1
    torch.testing.assert_close(
        triton_attention.attend_to_cache(query, cache, context, 1.5), expected
    )


@pytest.mark.parametrize("size", [32, 20])
def test_int8_is_expanded_as_it_is_read(size):
    query, cache, context = problem([70, 3], nodes=5, paged=True, size=size)
    pool = int8_cache.encode(cache * torch.logspace(-2, 0.5, size, device=DEVICE))
    expected = attend_to_cache(query, int8_cache.decode(pool, query.dtype), context)
    torch.testing.assert_close(triton_attention.attend_to_cache(query, pool, context), expected)
