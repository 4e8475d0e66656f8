from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from redraft.runtime.scheduler import Scheduler


@dataclass(eq=False)
class Job:
    slot: int = -1
    decoding: bool = False


@given(
    st.lists(st.tuples(st.sampled_from(["arrive", "arrive", "read", "leave"]), st.integers(0, 9)))
)
def test_rows_stay_packed_and_the_moves_carry_each_cache_along(events):
    scheduler, cache = Scheduler(3), {}
    for event, number in events:
        if event == "arrive":
            scheduler.waiting.append(Job())
        elif event == "read" and (job := scheduler.next_prompt()):
            job.decoding = True
            scheduler.finish_prompt()
        elif event == "leave" and scheduler.rows:
            del cache[row := number % len(scheduler.rows)]
            for source, target in scheduler.remove(row):
                assert target not in cache
                cache[target] = cache.pop(source)
        if job := scheduler.admit():
            cache[len(scheduler.rows) - 1] = job

        rows = scheduler.rows
        assert cache == dict(enumerate(rows))
        assert [job.decoding for job in rows] == [i < scheduler.decoding for i in range(len(rows))]
        assert len({job.slot for job in rows} & {0, 1, 2}) == len(rows) <= scheduler.decoding + 1


def test_a_prompts_chunks_alternate_with_decode_steps():
    scheduler = Scheduler(2)
    scheduler.waiting.extend([Job(), Job()])
    first = scheduler.admit()
    assert [scheduler.next_prompt() for _ in range(2)] == [first, first]
    scheduler.finish_prompt()
    second = scheduler.admit()
    assert [scheduler.next_prompt() for _ in range(4)] == [None, second, None, second]
