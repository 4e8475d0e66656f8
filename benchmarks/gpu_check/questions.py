"""Is the step a CUDA graph? Is a stage over no rows free? Does its time follow the context?"""

from functools import partial

from benchmarks.gpu_check.plans import BACKEND, LONG, SHORT
from benchmarks.gpu_check.steps import graphs_of, interleaved, time_steps
from redraft.progress import Reporter
from redraft.tools.profiling.profile import profile_engine
from tests.support import engines

EVERY_STAGE = {"temperature": 1, "top_k": 50, "top_p": 0.9, "presence_penalty": 0.1, "logprobs": 1}


def run(scratch):
    if not all((scratch / variant / "works").exists() for variant in ("current", "short")):
        yield {"status": "skipped", "reason": "The plans that it needs did not run."}
        return
    large, small = (
        engines.core_of(engines.open_engine(scratch / variant / "engine", BACKEND))
        for variant in ("current", "short")
    )

    def step(core, context, **settings):
        return partial(time_steps, core, context, tree_size=1, **settings)

    brief = SHORT // 4
    times = interleaved(
        {
            f"context {brief} of {SHORT}": step(small, brief),
            f"context {brief} of {LONG}": step(large, brief),
            f"context {LONG - SHORT} of {LONG}": step(large, LONG - SHORT),
            f"context {brief} of {LONG}, every sampling stage on": step(
                large, brief, **EVERY_STAGE
            ),
        }
    )
    yield {"runs_on": BACKEND, "step_ms": {name: each.ms for name, each in times.items()}}

    graphs = graphs_of(large)

    def with_graphs(capturable):
        graphs.capturable = capturable
        return step(large, brief)()

    # TensorRT-RTX does not say whether it replays, but the time does.
    if graphs.capturable:
        times = interleaved({"off": partial(with_graphs, False), "on": partial(with_graphs, True)})
        yield {"step_ms_with_cuda_graphs": {name: each.ms for name, each in times.items()}}

    with engines.running_on(BACKEND):
        folder, out = scratch / "short" / "engine", scratch / "inputs"
        steps = profile_engine(folder, out, lambda command: None, Reporter(quiet=True))
    yield {"stage_ms_with_sampling_over_no_rows": steps["decode"].stage_ms}
