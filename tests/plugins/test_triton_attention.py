"""The Triton kernel against the reference: on a GPU, or else under Triton's interpreter."""

import pytest
import torch

from redraft.plugins.context import AttentionContext
from redraft.plugins.ops import int8_cache
from redraft.plugins.ops.attention import attend_to_cache

triton_attention = pytest.importorskip("redraft.plugins.triton.attention")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BLOCK = 16


CASES = {
    "one node": {"lengths": [37], "nodes": 1},
    "an empty cache": {"lengths": [0], "nodes": 5},
    "ragged lengths, off the tile and the block": {"lengths": [0, 63, 64, 65, 201], "nodes": 3},
    "a full tree": {"lengths": [130, 17], "nodes": 32},
    "a window": {"lengths": [150, 3], "nodes": 7, "window": 40},
    "a window inside the tree": {"lengths": [70], "nodes": 9, "window": 2},
    "no groups, and an odd head size": {"lengths": [33], "nodes": 4, "heads": 2, "size": 20},
    "several tiles in a split": {"lengths": [300, 90], "nodes": 2, "programs": 8},
    "one split": {"lengths": [100, 9], "nodes": 2, "programs": 1},
    "fp16": {"lengths": [100, 5], "nodes": 8, "dtype": torch.float16, "size": 64},
}


def problem(lengths, nodes, paged, window=None, heads=6, size=32, dtype=torch.float32):
    rng, batch = torch.Generator().manual_seed(0), len(lengths)
    width = (max(lengths) + nodes) // BLOCK * BLOCK + 2 * BLOCK
    tree, depths = torch.eye(nodes, dtype=torch.bool), torch.zeros(nodes, dtype=torch.long)
    for node in range(1, nodes):
        parent = int(torch.randint(node, (), generator=rng))
        tree[node], depths[node] = tree[node] | tree[parent], depths[parent] + 1
    mask = torch.zeros(batch, 1, nodes, width, dtype=torch.bool)
    for row, length in enumerate(lengths):
        distance = (length + depths)[:, None] - torch.cat([torch.arange(length), length + depths])
        seen = torch.cat([torch.ones(nodes, length, dtype=torch.bool), tree], dim=1)
        mask[row, 0, :, : length + nodes] = seen & (distance < (window or width))
    slots = torch.randperm(batch * width, generator=rng).view(batch, -1) if paged else None
    shape = (1, 4, batch * width, size) if paged else (batch, 4, width + 7, size)
    query, cache = (
        torch.randn(s, generator=rng).to(DEVICE, dtype)
        for s in ((batch, heads, nodes, size), shape)
    )
    tensors = (t if t is None else t.to(DEVICE) for t in (torch.tensor(lengths), mask, slots))
    return query, cache, AttentionContext(*tensors, window)


def poison_what_is_not_live(cache, context, nodes):
    for row, length in enumerate(context.lengths.tolist()):
        first = length + 1 - (context.window or length + 1)
        dead = [p for p in range(context.mask.shape[3]) if not first <= p < length + nodes]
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
    poison_what_is_not_live(cache, context, sizes["nodes"])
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
