"""Token recycling: the table, the trees that grow from it, and engines that learn as they run."""

import math
import random
from types import SimpleNamespace

import numpy as np
import pytest

from redraft import SamplingParams
from redraft.runtime.speculation import recycling, successors
from redraft.runtime.speculation.host_drafter import Chain
from redraft.runtime.speculation.recycling import Recycler, Root
from redraft.runtime.speculation.successors import SuccessorTable
from redraft.runtime.worker.batch import HostTree, Likely
from redraft.tools.acceptance import measure_acceptance
from redraft.tools.bench import timed
from tests.support import engines, reference, tiny

SURE = [0.0, -30.0]  # the logits of two tokens


def teach(table, context, tokens, logits=SURE, salt=0):
    table.learn([(salt, context)], np.array([tokens]), np.array([logits], np.float32))


def likeliest(table, context, salt=0):
    return next(iter(table.successors(salt, context)), None)


def test_the_longest_known_context_answers_and_is_trusted_most():
    table = SuccessorTable(2)
    teach(table, (1, 2, 3), [10, 11])
    for _ in range(3):
        teach(table, (4, 5, 3), [20, 21])
    assert [likeliest(table, c) for c in ((1, 2, 3), (9, 2, 3), (9, 9, 3))] == [10, 10, 20]
    assert likeliest(table, (3, 3, 9)) is None
    odds = [table.successors(0, c)[20] for c in ((4, 5, 3), (9, 5, 3), (9, 9, 3))]
    assert 1 > odds[0] > odds[1] > odds[2]


def test_a_small_table_forgets_but_never_answers_for_another_context_or_salt(monkeypatch):
    monkeypatch.setattr(successors, "_SLOTS", 16)
    table, rng = SuccessorTable(2), random.Random(0)
    answered = 0
    for _ in range(300):
        contexts = [(rng.randrange(3), tuple(rng.choices(range(4), k=3))) for _ in range(5)]
        own = [100 * salt + 10 * context[-1] for salt, context in contexts]
        tokens = np.array([rng.sample(range(first, first + 10), 2) for first in own])
        table.learn(contexts, tokens, np.array([[0, -1]] * 5, np.float32))
        salt, context = rng.randrange(3), tuple(rng.choices(range(4), k=3))
        odds = table.successors(salt, context)
        answered += bool(odds)
        assert all(token // 10 == 10 * salt + context[-1] for token in odds)
        assert len(odds) in (0, 2) and 0 <= sum(odds.values()) < 1
    assert 50 < answered < 300


def recycler_after(tree, likely, logits=SURE, seconds=1.0):
    """One that has seen a step, whose tree followed the tokens 1, 2 and 3."""
    recycler = Recycler(SimpleNamespace(likely_tokens=2, draft_len=3, max_nodes=8))
    seen = Likely(np.array(likely), np.array([logits] * len(likely), np.float32), first_rows=[0])
    result = SimpleNamespace(likely=seen, seconds=seconds)
    recycler.learn({0: Root(0, (1, 2, 3), 8)}, SimpleNamespace(trees={0: tree}), result)
    return recycler


def test_a_rejected_branch_teaches_too():
    tree = HostTree(tokens=[3, 40, 50, 41], parents=[-1, 0, 0, 1], masks=[])
    recycler = recycler_after(tree, [[7, 0], [41, 0], [51, 0], [42, 0]])
    assert list(recycler.grow(Root(0, (8, 9, 40), 8), chains=[])) == [(41,), (41, 42)]
    assert list(recycler.grow(Root(0, (8, 9, 50), 8), chains=[])) == [(51,)]


def test_a_step_that_overflowed_teaches_nothing():
    recycler = recycler_after(HostTree([3], [-1], []), [[7, 0]], logits=[math.nan, 0])
    assert not recycler.grow(Root(0, (1, 2, 3), 8), chains=[])


def test_an_ngram_and_the_table_add_up_where_they_agree_and_compete_where_not():
    recycler = recycler_after(HostTree([3], [-1], []), [[7, 0]])

    def grown(*tokens):
        scores = np.log([0.6, 0.5, 0.4]).tolist()
        return recycler.grow(Root(0, (1, 2, 3), 8), [Chain(list(tokens), scores)] * bool(tokens))

    alone, agreeing, competing = grown(), grown(7, 8, 9), grown(5, 8, 9)
    assert agreeing[7,] > alone[7,] > competing[7,]
    assert agreeing[7, 8, 9] > competing[5, 8, 9]
    assert list(competing.values()) == sorted(competing.values(), reverse=True)


def test_the_host_grows_only_the_trees_that_a_step_leaves_time_for():
    seconds = 32.5 * recycling._SECONDS_PER_NODE / recycling._HOST_SHARE
    recycler = recycler_after(HostTree([3], [-1], []), [[7, 0]], seconds=seconds)
    adaptive, fixed = (SimpleNamespace(salt=b"", tokens=[1], tree_size=n) for n in (None, 7))
    assert [root.nodes for root in recycler.roots(dict(enumerate([adaptive] * 8))).values()] == [
        4
    ] * 8
    assert recycler.roots(dict(enumerate([*[adaptive] * 8, fixed]))) == {8: Root(0, (1,), 7)}


@pytest.mark.parametrize("backend", engines.BACKENDS)
def test_an_engine_learns_from_one_request_for_the_next_with_the_same_salt(backend, tmp_path):
    """No token of the text repeats, so an n-gram never helps."""
    model = tiny.reciting_model()
    with engines.engine_for(model, tmp_path, backend, drafter="ngram") as engine:

        def steps(first, salt, **settings):
            params = SamplingParams(max_tokens=21, tree_size=4, **settings)
            (result,) = engine.generate([{"prompt": [first], "cache_salt": salt}], params)
            assert result.token_ids == reference.greedy(model, [first], 21)
            return result.stats.steps

        assert steps(40, "a") == 20
        assert steps(41, "a") <= 6
        assert steps(41, "b") == steps(41, None) == 20
        assert steps(41, "a", logits_processors=[lambda tokens, logits: logits]) == 5
        assert steps(41, "a", temperature=0.1, seed=0) == 5


def test_the_tools_do_not_count_an_answer_that_is_only_recalled(tmp_path):
    params = SamplingParams(max_tokens=21)
    with engines.engine_for(tiny.reciting_model(), tmp_path, "torch", drafter="ngram") as engine:
        core = engines.core_of(engine)
        engine.generate([[40]], params)
        assert measure_acceptance(core, [[40]], params).by_depth == [0, 0, 0]
        first, second = timed(core, 4), timed(core, 4)
        warm_up_and_two_more = [first([40], params).steps for _ in range(3)]
        assert warm_up_and_two_more == [20, 20, 5]
        assert [second([40], params).steps for _ in range(2)] == [20, 20]
