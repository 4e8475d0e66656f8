"""Beams to tree and verification, against plain Python."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from redraft.step import tree as trees
from redraft.step.verification import verify

ROOT = 7
BEAMS = [[7, 3, 5, 2], [7, 3, 8, 2], [7, 4, 5, 2], [7, 3, 5, 9]]
STEP_SCORES = [[-0.1, -0.2, -0.3], [-0.1, -0.9, -0.1], [-1.5, -0.1, -0.1], [-0.1, -0.2, -0.5]]


def prefixes(beams, step_scores):
    found = [((ROOT,), 0.0)]
    for beam, steps in zip(beams, step_scores, strict=True):
        found += [(tuple(beam[: d + 1]), sum(steps[:d])) for d in range(1, len(beam))]
    return found


def as_candidates(paths, width):
    padded = [[*path, *[-1] * (width - len(path))] for path, _ in paths]
    return trees.Candidates(torch.tensor([padded]), torch.tensor([[s for _, s in paths]]))


def plain_nodes(paths, max_nodes):
    live = [(-s, len(path), i, path) for i, (path, s) in enumerate(paths) if s > -math.inf]
    return list(dict.fromkeys(path for *_, path in sorted(live)))[:max_nodes]


def plain_tree(nodes, max_nodes):
    padding = max_nodes - len(nodes)
    mask = [[i == j for j in range(max_nodes)] for i in range(max_nodes)]
    for i, path in enumerate(nodes):
        mask[i][: len(nodes)] = [path[: len(other)] == other for other in nodes]
    return (
        [p[-1] for p in nodes] + [ROOT] * padding,
        [len(p) - 1 for p in nodes] + [0] * padding,
        mask,
    )


def listed(tree):
    return tuple(part[0].tolist() for part in tree)


@st.composite
def drafts(draw, dead=(-math.inf, math.nan)):
    """Few tokens and few scores, so that duplicates and ties are the rule."""
    count, depth = draw(st.integers(1, 4)), draw(st.integers(1, 4))

    def table(values):
        return draw(
            st.lists(
                st.lists(values, min_size=depth, max_size=depth), min_size=count, max_size=count
            )
        )

    beams = [[ROOT, *beam] for beam in table(st.sampled_from([0, 1, ROOT]))]
    return beams, table(st.sampled_from([0.0, -0.5, -0.5, -1.0, -2.0, *dead]))


def test_the_worked_example_from_beams_to_verdict():
    nodes = trees.best_nodes(as_candidates(prefixes(BEAMS, STEP_SCORES), 4), torch.arange(9))
    tree = trees.to_tree(nodes)
    assert tree.tokens.tolist() == [[7, 3, 5, 2, 9, 8, 2, 4, 5]]
    assert tree.depths.tolist() == [[0, 1, 2, 3, 3, 2, 3, 1, 2]]
    assert tree.mask[0, 6].nonzero().flatten().tolist() == [0, 1, 5, 6]
    cells = trees.locate_cells(torch.tensor([BEAMS]), nodes)
    assert cells.tolist() == [[[0, 1, 2, 3], [0, 1, 5, 6], [0, 7, 8, -1], [0, 1, 2, 4]]]

    verdict = verify(tree, torch.tensor([[3, 8, 2, 0, 0, 6, 0, 5, 2]]), draft_len=3)
    assert verdict.path[verdict.on_path].tolist() == [0, 1, 5]
    assert (verdict.length.item(), verdict.last.item()) == (3, 5)


@given(drafts(), st.integers(1, 20))
def test_beams_become_the_plain_tree(draft, max_nodes):
    beams, paths = draft[0], prefixes(*draft)
    nodes = trees.best_nodes(as_candidates(paths, len(beams[0])), torch.arange(max_nodes))
    expected = plain_nodes(paths, max_nodes)
    assert listed(trees.to_tree(nodes)) == plain_tree(expected, max_nodes)
    assert all(path[:-1] in expected[:i] for i, path in enumerate(expected) if i)

    number = {path: i for i, path in enumerate(expected)}
    cells = [[number.get(tuple(beam[: d + 1]), -1) for d in range(len(beam))] for beam in beams]
    assert trees.locate_cells(torch.tensor([beams]), nodes)[0].tolist() == cells


@given(drafts(), st.integers(1, 12), st.data())
def test_verification_walks_down_while_a_child_carries_the_pick(draft, nodes, data):
    paths, depth = prefixes(*draft), len(draft[0][0]) - 1
    size = data.draw(st.integers(1, nodes))
    picks = data.draw(st.lists(st.sampled_from([0, 1, ROOT]), min_size=nodes, max_size=nodes))
    tree = trees.to_tree(trees.best_nodes(as_candidates(paths, depth + 1), torch.arange(12)))
    tree = trees.first_nodes(tree, torch.arange(nodes))
    tree = trees.pad_from(tree, torch.arange(nodes), torch.tensor([size]))
    kept, path = plain_nodes(paths, size), [0]
    assert listed(tree) == plain_tree(kept, nodes)

    while (child := (*kept[path[-1]], picks[path[-1]])) in kept:
        path.append(kept.index(child))
    verdict = verify(tree, torch.tensor([picks]), depth)
    assert verdict.path[verdict.on_path].tolist() == path
    assert (verdict.length.item(), verdict.last.item()) == (len(path), path[-1])


def test_a_node_is_not_accepted_below_a_wrong_grandparent():
    chain = [[ROOT, 3, 5, 2]]
    nodes = trees.best_nodes(as_candidates(prefixes(chain, [[-0.1] * 3]), 4), torch.arange(4))
    verdict = verify(trees.to_tree(nodes), torch.tensor([[9, 5, 2, 0]]), draft_len=3)
    assert verdict.path[verdict.on_path].tolist() == [0]


@given(drafts(dead=()), st.integers(1, 12), st.data())
def test_chains_merge_into_the_tree(draft, count, data):
    beams, steps = draft
    split, width, node_range = (
        data.draw(st.integers(0, len(beams) - 1)),
        len(beams[0]),
        torch.arange(count),
    )
    nodes = trees.best_nodes(
        as_candidates(prefixes(beams[:split], steps[:split]), width), node_range
    )
    chains, scores = (
        torch.tensor([beams[split:]])[:, :, 1:],
        torch.tensor([steps[split:]]).cumsum(-1),
    )
    both = trees.with_chains(trees.to_tree(nodes), nodes.scores, chains, scores)
    merged = trees.to_tree(trees.best_nodes(both, node_range))
    assert listed(merged) == plain_tree(plain_nodes(prefixes(beams, steps), count), count)
