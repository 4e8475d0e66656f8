"""The scheduler and the cache's managers, driven as the core drives them, with no model.

Each slot of the simulated cache holds the salt and the text that led up to it, and so does each
recurrent state. A request that reads anything but its own text fails the simulation.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st

from redraft.runtime.kv_manager.blocks import BlockManager
from redraft.runtime.kv_manager.manager import KVManager
from redraft.runtime.kv_manager.rows import RowManager
from redraft.runtime.kv_manager.snapshots import SnapshotManager
from redraft.runtime.scheduler import Scheduler, TokenBudget
from redraft.runtime.virtual_tokens import VirtualTokens
from redraft.runtime.worker import batch

ROWS, BLOCK, LOOKAHEAD, LONGEST, END = 3, 4, 3, 64, 2
BUDGET = TokenBudget(tokens=16, shared_chunk=16, scored_chunk=4)


@dataclass(eq=False)
class Job:
    tokens: list
    length: int = LONGEST  # at which it is done
    salt: bytes = b""
    needs_every_logit: bool = False
    cancelled: bool = False
    seq_slot: int = -1
    cached: int = 0
    shareable: int = 0
    reused: int = 0
    blocks: list = field(default_factory=list)
    virtual = VirtualTokens()

    def __post_init__(self):
        self.prompt_length = len(self.tokens)

    @property
    def prefill_end(self):
        return len(self.tokens)

    @property
    def done(self):
        return self.cancelled or len(self.tokens) >= self.length

    @property
    def has_answered(self):
        return len(self.tokens) > self.prompt_length

    def text(self, length):
        return (self.salt, *self.tokens[:length]) if length else None


class Simulation:
    def __init__(self, blocks=0, snapshots=0, budget=BUDGET, rows=ROWS):
        self.store = BlockManager(blocks, BLOCK) if blocks else RowManager(rows)
        snapshot_manager = SnapshotManager(snapshots, [END]) if snapshots else None
        kv = KVManager(rows, self.store, LOOKAHEAD, snapshot_manager)
        self.scheduler = Scheduler(rows, budget, kv)
        self.is_paged = bool(blocks)
        self.is_hybrid = bool(snapshots)
        self.cache = defaultdict(dict)  # by block or row, and then by slot
        self.states = {}
        self.snapshots = {}
        self.counts = Counter()

    def add(self, *args, **options):
        job = Job(*args, **options)
        self.scheduler.add(job)
        return job

    def finish(self, *jobs):
        while not all(job.done for job in jobs):
            self.step()
        self.step()

    def step(self, accepted=1):
        running = [job for job in self.scheduler.running if not job.done]
        schedule = self.scheduler.schedule()
        preempted = [
            j for j in running if j not in self.scheduler.running or j in schedule.admitted
        ]
        assert not running or running[0] not in preempted  # the oldest always runs
        self.counts.update(preempted=len(preempted))
        for job, reused in schedule.admitted.items():
            job.reused = reused
            self.counts.update(hits=reused > 0)
        for update in schedule.updates:
            self.apply(update)

        assert sum(schedule.chunks.values()) <= self.scheduler.budget.tokens
        if len(schedule.requests) > 1:
            assert max(schedule.chunks.values(), default=0) <= self.scheduler.budget.shared_chunk
        for index, job in enumerate(schedule.requests):
            row = schedule.first_row + index
            if index not in schedule.chunks:
                job.tokens += [0] * accepted
                self.run(job, row, accepted, rejected=LOOKAHEAD - accepted)
            elif schedule.chunks[index]:
                self.run(job, row, schedule.chunks[index], rejected=0)
                if job.cached == len(job.tokens):
                    self.scheduler.finish_prefill(job)
                    job.tokens.append(0)
        self.check_books()
        return schedule

    def run(self, job, row, tokens, rejected):
        end = job.cached + tokens
        for position in range(end + rejected):
            owner, slot = self.locate(job.blocks, row, position)
            if position < job.cached:
                assert self.cache[owner][slot] == job.text(position + 1)
                continue
            assert sum(owner in other.blocks for other in self.scheduler.running) <= 1
            self.cache[owner][slot] = job.text(position + 1) if position < end else "rejected"
        if self.is_hybrid:
            assert not job.cached or self.states[row] == job.text(job.cached)
            self.states[row] = job.text(end)
        self.scheduler.advance(job, tokens)

    def locate(self, blocks, row, position):
        return (blocks[position // BLOCK], position % BLOCK) if self.is_paged else (row, position)

    def apply(self, update):
        cache = self.cache
        states = self.states
        self.counts.update([type(update).__name__])
        match update:
            case batch.SwapRows(first, second):
                states[first], states[second] = states.get(second), states.get(first)
                if not self.is_paged:
                    cache[first], cache[second] = cache[second], cache[first]
            case batch.ClearRow(row, kept):
                cache[row] = {slot: cache[row][slot] for slot in range(kept)}
            case batch.CopyRow(source, target, length):
                cache[target] = {slot: cache[source][slot] for slot in range(length)}
            case batch.ClearBlocks(blocks):
                cache.update({block: {} for block in blocks})
            case batch.SaveSnapshot(number, (row, blocks, length)):
                partial = dict(cache[blocks[length // BLOCK]]) if self.has_partial(length) else None
                self.snapshots[number] = (states[row], partial)
            case batch.LoadSnapshot(number, (row, blocks, length)):
                states[row], partial = self.snapshots[number]
                if self.has_partial(length):
                    cache[blocks[length // BLOCK]] = dict(partial)

    def has_partial(self, length):
        return self.is_paged and length % BLOCK

    def check_books(self):
        running = self.scheduler.running
        assert len({job.seq_slot for job in running}) == len(running)
        if self.is_paged:
            holders = {block for job in running for block in job.blocks}
            assert self.store.held == len(holders) and 0 not in holders


# Runs of few tokens, so that prompts often begin alike.
RUNS = st.lists(st.tuples(st.integers(0, END), st.sampled_from([1, 7, 17])), min_size=1, max_size=3)
ARRIVALS = st.tuples(
    RUNS, st.integers(1, 9), st.sampled_from([b"", b"", b"salt"]), st.integers(0, 9)
)
EVENTS = st.lists(st.one_of(ARRIVALS, st.integers(1, LOOKAHEAD), st.floats(0, 0.99)), max_size=50)
BUDGETS = st.builds(TokenBudget, st.integers(4, 32), st.sampled_from([0, 3, 32]), st.just(4))


@given(EVENTS, st.sampled_from([0, 0, 19, 30]), st.sampled_from([0, 1, 4]), BUDGETS)
def test_each_request_reads_its_own_text_and_none_starves(events, blocks, snapshots, budget):
    simulation = Simulation(blocks, snapshots, budget)
    jobs = []
    for event in events:
        if isinstance(event, tuple):
            runs, answer, salt, luck = event
            prompt = [token for token, length in runs for _ in range(length)]
            if luck < 3 and jobs and len(jobs[-1].tokens) < LONGEST - 12:  # a chat's next turn
                prompt = [*jobs[-1].tokens, END, 1]
            jobs.append(simulation.add(prompt, len(prompt) + answer, salt, luck == 9))
        elif isinstance(event, int):
            simulation.step(accepted=event)
        elif jobs:
            jobs[int(event * len(jobs))].cancelled = True
    # Each is served in a bounded time, though short ones keep coming.
    for job in jobs:
        for _ in range(4 * LONGEST):
            if not job.done:
                simulation.add([1], length=2)
                simulation.step()
        assert job.done
    for latecomer in [*simulation.scheduler.running, *simulation.scheduler.waiting]:
        latecomer.cancelled = True
    simulation.step()
    assert not simulation.scheduler.running and not simulation.scheduler.waiting


@pytest.mark.parametrize(
    ("blocks", "snapshots", "met"),
    [(0, 0, "CopyRow"), (19, 0, "preempted"), (0, 4, "LoadSnapshot"), (19, 4, "LoadSnapshot")],
)
def test_the_simulation_meets_shortages_and_shared_prefixes(blocks, snapshots, met):
    simulation = Simulation(blocks, snapshots)
    simulation.finish(*(simulation.add([0] * 17 + [END, last]) for last in range(4)))
    assert simulation.counts[met] and simulation.counts["hits"] >= 2


def test_short_prompts_share_one_call():
    simulation = Simulation(rows=4)
    jobs = [simulation.add([token] * 4) for token in range(4)]
    assert simulation.step().chunks == dict.fromkeys(range(4), 4)
    assert all(job.has_answered for job in jobs)


@pytest.mark.parametrize("shared_chunk", [16, 4])
def test_a_short_request_passes_a_long_prompt(shared_chunk):
    simulation = Simulation(budget=BUDGET._replace(shared_chunk=shared_chunk))
    long = simulation.add([0] * 200, length=300)
    simulation.step()
    short = simulation.add([1, 1])
    simulation.step()
    assert short.has_answered and long.cached <= 2 * BUDGET.tokens


def test_a_stream_gets_a_token_in_every_call_while_prompts_are_read():
    simulation = Simulation()
    stream = simulation.add([1], length=300)
    simulation.step()
    long = simulation.add([0] * 200, length=300)
    calls = 0
    while not long.has_answered:
        assert sum(simulation.step().chunks.values()) == BUDGET.tokens // 2
        calls += 1
    assert len(stream.tokens) == 2 + calls


def test_a_long_prompt_keeps_its_share_among_short_ones():
    simulation = Simulation()
    long = simulation.add([0] * 200, length=300)
    for call in range(1, 11):
        simulation.add([call + END] * 15, length=16)
        simulation.step()
        assert long.cached >= call * BUDGET.tokens // 4


@pytest.mark.parametrize("blocks", [0, 60])
def test_requests_that_arrive_together_read_their_common_prefix_once(blocks):
    simulation = Simulation(blocks)
    jobs = [simulation.add([0] * 48 + [last] * 2) for last in (3, 4, 5)]
    simulation.finish(*jobs)
    assert [job.reused for job in jobs] == [0, 48, 48]


def test_a_free_row_keeps_its_text_until_it_is_the_least_recently_used():
    simulation = Simulation()

    def visit(token):
        job = simulation.add([token] * 20, length=21)
        simulation.finish(job)
        return job.reused

    assert [visit(token) for token in (1, 2, 3, 1, 4, 3, 1, 2)] == [0, 0, 0, 19, 0, 19, 19, 0]


def test_idle_blocks_are_kept_and_evicted_oldest_first():
    simulation = Simulation(blocks=6)

    def visit(token):
        job = simulation.add([token] * 5, length=6)
        simulation.finish(job)
        return job.reused

    hits = [visit(token) for token in (1, 2, 3, 4, 1, 5, 3, 4, 1, 2)]
    assert hits == [0, 0, 0, 0, 4, 0, 4, 4, 4, 0]


@pytest.mark.parametrize("blocks", [0, 90])
def test_a_hybrid_branches_after_the_system_prompt_the_last_message_and_the_answer(blocks):
    simulation = Simulation(blocks, snapshots=7)
    system = [3] * 20 + [END]
    question = [4] * 20 + [END]
    first = simulation.add([*system, *question, 5, 5], length=64)
    simulation.finish(first)

    def reused(prompt):
        job = simulation.add(prompt, length=len(prompt) + 1)
        simulation.finish(job)
        return job.reused

    assert reused([*first.tokens, END, 6]) == len(first.tokens) - 1
    assert reused([*system, *question, 7, 7, 7]) == len(system + question)
    assert reused([*system, 8, 8, 8]) == len(system)


def test_a_long_prompt_keeps_its_share_of_the_calls_that_prompts_have_to_themselves():
    simulation = Simulation(budget=BUDGET._replace(shared_chunk=3))
    long = simulation.add([0] * 200, length=300)
    for call in range(80):
        simulation.add([call + END] * 9, length=10)
        simulation.step()
    assert long.cached >= 80 // 2 // 4 * BUDGET.tokens


def test_a_prompt_is_read_first_as_far_as_a_short_request_waits_for_it():
    simulation = Simulation()
    simulation.add([0] * 200, length=300)
    simulation.step()
    simulation.add([1] * 20 + [3] * 300, length=400)
    short = simulation.add([1] * 20 + [4])
    for _ in range(3):
        simulation.step()
    assert short.has_answered and short.reused == 20


def test_requests_wait_only_once_for_a_prefix_that_the_cache_does_not_keep():
    simulation = Simulation(snapshots=1, rows=8, budget=TokenBudget(256, 256, 4))
    jobs = [simulation.add([0] * 17 + [last] * 2) for last in range(3, 11)]
    for _ in range(4):
        simulation.step()
    assert all(job.has_answered for job in jobs)
