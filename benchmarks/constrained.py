"""Constrained decoding on extraction tasks, and what it costs unconstrained requests."""

import json
import time
from dataclasses import replace

import jsonschema

import redraft
from benchmarks.common import opened, parser_for
from benchmarks.extractions import TASKS
from redraft.cli.bench import print_results
from redraft.progress import Reporter
from redraft.runtime.inputs.prompts import make_request
from redraft.tools.prompts import Case
from redraft.tools.race import Timing, race

BESIDE = 3  # neighbours in a batch


def question(text, schema):
    content = (
        f"{text}\n\nExtract the facts as JSON with the keys {', '.join(schema['properties'])}."
    )
    return [{"role": "user", "content": content}]


def contender(core, *, constrained=False, tree_size=None, neighbours=None):
    """Its "prompt" is the number of a task. `neighbours` says whether those are constrained."""

    def start(task, params, is_constrained):
        text, schema = TASKS[task % len(TASKS)]
        params = replace(
            params, tree_size=tree_size, json_schema=schema if is_constrained else None
        )
        return core.add(make_request(question(text, schema), params, core.manifest, core.tokenizer))

    def run(numbers, params):
        (task,), others = numbers, range(1, 1 + BESIDE * (neighbours is not None))
        beside = [start(task + offset, params, neighbours) for offset in others]
        stream = start(task, params, constrained)
        while not stream.chunk_count:
            core.step()
        started, steps = time.perf_counter(), 0
        # With neighbours it is timed only while all of them run, so that the batches are alike.
        while not any(each.done for each in (stream, *beside)):
            core.step()
            steps += 1
        seconds = time.perf_counter() - started
        if (
            constrained
            and stream.finished
            and (done := stream.completion()).finish_reason == "stop"
        ):
            jsonschema.validate(json.loads(done.text), TASKS[task][1])
        for each in (stream, *beside):
            core.abort(each)
        core.step()
        tokens = [token for chunk in stream.chunks() for token in chunk.token_ids]
        return Timing(tokens, steps, 0.0, seconds)

    return run


def main():
    arguments = parser_for(__doc__).parse_args()
    core, params = (
        opened(arguments, "fp32"),
        redraft.SamplingParams(max_tokens=arguments.max_tokens),
    )
    cases = [Case("all", [task]) for task in range(0, len(TASKS), arguments.every)]
    alone = {
        "constrained, plain": contender(core, constrained=True, tree_size=1),
        "constrained": contender(core, constrained=True),
        "unconstrained": contender(core),
    }
    in_a_batch = {
        f"beside {BESIDE} unconstrained": contender(core, neighbours=False),
        f"beside {BESIDE} constrained": contender(core, neighbours=True),
    }
    print_results(race(alone, cases, params, Reporter()))
    print_results(race(in_a_batch, cases, replace(params, max_tokens=32), Reporter()))


if __name__ == "__main__":
    main()
