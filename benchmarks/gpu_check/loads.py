"""An 8B model's shape under load: a full batch of long requests, top-p, and a long prompt."""

from functools import partial

from benchmarks.gpu_check.part import HAS_GPU, NO_TENSORRT, lacks_tensorrt
from benchmarks.gpu_check.random_engine import OPENERS
from benchmarks.gpu_check.shapes import CONTEXT, subject
from benchmarks.gpu_check.steps import interleaved, time_prompt, time_steps
from redraft.runtime.core import EngineCore

BATCH, LONG_CONTEXT, PROMPT, CAPACITY = (32, 4000, 8000, 8704) if HAS_GPU else (3, 70, 520, 1152)
TOP_P = {"temperature": 0.7, "top_p": 0.9}


def run(scratch, backend):
    if backend == "tensorrt" and lacks_tensorrt():
        yield NO_TENSORRT
        return
    timed = subject("redrafter", BATCH, CAPACITY)
    yield {"shape": timed.name, "backend": backend, "batch": BATCH, "context": LONG_CONTEXT}
    core = EngineCore(*OPENERS[backend](timed, scratch))
    prompt = interleaved({"prompt": partial(time_prompt, core, PROMPT)})["prompt"]
    yield {"prompt_tokens": PROMPT, "prompt_tokens_per_second": 1000 * PROMPT / prompt.ms}
    alone, full = partial(time_steps, core, CONTEXT), partial(time_steps, core, LONG_CONTEXT, BATCH)
    times = interleaved(
        {
            "one request": partial(alone, tree_size=1),
            "one request, top-p": partial(alone, tree_size=1, **TOP_P),
            "full batch": partial(full, tree_size=1),
            "full batch, 16 nodes, top-p": partial(full, tree_size=16, **TOP_P),
        }
    )
    yield {
        "step_ms": {name: each.ms for name, each in times.items()},
        "full_batch_plain_tokens_per_second": 1000 * BATCH / times["full batch"].ms,
    }
