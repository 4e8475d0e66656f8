from collections import Counter
from dataclasses import dataclass, field

from hypothesis import given
from hypothesis import strategies as st

from redraft.runtime.kv_blocks import BlockManager
from redraft.runtime.scheduler import Scheduler


@dataclass(eq=False)
class Job:
    seq_slot: int = -1
    cached: int = 0
    needs_every_logit: bool = False
    decoding: bool = False
    done: bool = False


@given(
    st.lists(st.tuples(st.sampled_from(["arrive", "arrive", "read", "leave"]), st.integers(0, 9)))
)
def test_rows_stay_packed_and_the_moves_carry_each_cache_along(events):
    scheduler, cache = Scheduler(3), {}
    for event, number in events:
        if event == "arrive":
            scheduler.add(Job(cached=number))
        elif event == "leave" and scheduler.rows:
            scheduler.rows[number % len(scheduler.rows)].done = True

        schedule = scheduler.schedule()
        for freed in schedule.freed_rows:
            assert cache.pop(freed.row) in schedule.ended
            for move in freed.moves:
                assert move.target not in cache and move.cached == cache[move.source].cached
                cache[move.target] = cache.pop(move.source)
        if schedule.admitted:
            cache[len(scheduler.rows) - 1] = schedule.admitted
        if schedule.prefill:
            scheduler.advance(schedule.prefill, number)
            if event == "read":
                schedule.prefill.decoding = True
                scheduler.finish_prefill()

        rows = scheduler.rows
        assert cache == dict(enumerate(rows))
        assert [job.decoding for job in rows] == [i < scheduler.decoding for i in range(len(rows))]
        assert len({job.seq_slot for job in rows} & {0, 1, 2}) == len(rows)
        assert len(rows) <= scheduler.decoding + 1


def test_a_prompts_chunks_alternate_with_decode_steps():
    scheduler, first, second = Scheduler(2), Job(), Job()
    scheduler.add(first)
    scheduler.add(second)
    assert [scheduler.schedule().prefill for _ in range(2)] == [first, first]
    scheduler.finish_prefill()
    schedules = [scheduler.schedule() for _ in range(4)]
    assert [schedule.prefill for schedule in schedules] == [None, second, None, second]
    assert [schedule.decode for schedule in schedules] == [[first], [], [first], []]


BLOCK, LOOKAHEAD, LONGEST = 4, 3, 24


@dataclass(eq=False)
class Tenant:
    tokens: list
    length: int
    seq_slot: int = -1
    cached: int = 0
    needs_every_logit: bool = False
    blocks: list = field(default_factory=list)
    cancelled: bool = False
    salt: bytes = b""

    @property
    def done(self):
        return self.cancelled or len(self.tokens) >= self.length


class Simulation:
    """The core's use of the scheduler. Each slot of the pool holds the text that led up to it."""

    def __init__(self, blocks):
        self.manager = BlockManager(blocks, BLOCK)
        self.scheduler, self.pool = Scheduler(3, self.manager, LOOKAHEAD), {}
        self.preempted = self.hits = 0

    def step(self, accepted):
        scheduler = self.scheduler
        running = [tenant for tenant in scheduler.rows if not tenant.done]
        finished = len(scheduler.rows) - len(running)
        schedule = scheduler.schedule()
        preempted = len(schedule.freed_rows) - finished
        assert not running or preempted < len(running)  # the oldest always runs
        self.preempted += preempted
        if schedule.admitted and schedule.admitted.cached:
            self.hits += 1
        for block in schedule.new_blocks:
            self.pool[block] = [None] * BLOCK
        if tenant := schedule.prefill:
            self.write(tenant, min(tenant.cached + 5, len(tenant.tokens)), spare=0)
            if tenant.cached == len(tenant.tokens):
                scheduler.finish_prefill()
                tenant.tokens.append(0)
        else:
            for tenant in schedule.decode:
                tenant.tokens += [0] * accepted
                self.write(tenant, len(tenant.tokens) - 1, spare=LOOKAHEAD - accepted)
        holders = Counter(block for tenant in scheduler.rows for block in tenant.blocks)
        assert self.manager.held == len(holders) and 0 not in holders

    def write(self, tenant, end, spare):
        for position in range(end + spare):
            block, text = tenant.blocks[position // BLOCK], tenant.tokens[: position + 1]
            if position < tenant.cached:
                assert self.pool[block][position % BLOCK] == text
            else:
                assert sum(block in other.blocks for other in self.scheduler.rows) == 1
                self.pool[block][position % BLOCK] = text if position < end else "rejected"
        self.scheduler.advance(tenant, end - tenant.cached)


ARRIVALS = st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=3), st.integers(1, 5))
EVENTS = st.lists(st.one_of(ARRIVALS, st.integers(1, LOOKAHEAD), st.floats(0, 0.99)), max_size=60)


@given(EVENTS, st.integers(8, 14))
def test_no_block_is_leaked_or_written_while_shared_and_no_request_starves(events, blocks):
    simulation, tenants = Simulation(blocks), []
    for event in events:
        if isinstance(event, tuple):
            tenants.append(Tenant([t for t in event[0] for _ in range(event[1])], LONGEST))
            simulation.scheduler.add(tenants[-1])
        elif isinstance(event, int):
            simulation.step(accepted=event)
        elif tenants:
            tenants[int(event * len(tenants))].cancelled = True
    # Each is served in the time that it and those before it would take alone, though more come.
    for tenant in tenants:
        for _ in range(3 * LONGEST):
            if not tenant.done:
                simulation.scheduler.add(Tenant([1], LONGEST))
                simulation.step(accepted=1)
        assert tenant.done
    for latecomer in [*simulation.scheduler.rows, *simulation.scheduler.waiting]:
        latecomer.cancelled = True
    simulation.step(accepted=1)
    assert simulation.manager.held == 0


def test_the_simulation_meets_shortages_and_shared_prefixes():
    simulation = Simulation(blocks=9)
    simulation.scheduler.waiting.extend(Tenant([0] * 5 + [t], LONGEST) for t in range(3))
    for _ in range(60):
        simulation.step(accepted=2)
    assert simulation.preempted and simulation.hits > 2 and not simulation.scheduler.rows


def test_idle_blocks_are_kept_and_evicted_oldest_first():
    manager = BlockManager(blocks=6, block_size=BLOCK)

    def visit(token):
        tenant = Tenant([token] * 5, LONGEST)
        hit, tenant.cached = manager.allocate(tenant, 5), 5
        assert hit is not None
        manager.share(tenant)
        manager.release(tenant)
        return hit

    hits = [visit(token) for token in (1, 2, 3, 4, 1, 5, 3, 4, 1, 2)]
    assert hits == [0, 0, 0, 0, 4, 0, 4, 4, 4, 0]
