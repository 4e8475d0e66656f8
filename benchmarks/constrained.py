"""Constrained decoding on extraction tasks, and what it costs unconstrained requests."""

import json
import time
from dataclasses import replace
from uuid import uuid4

import jsonschema

import redraft
from benchmarks.common import opened, parser_for
from benchmarks.extractions import TASKS
from redraft.cli.bench import print_results
from redraft.progress import Reporter
from redraft.runtime.inputs.prompts import make_request
from redraft.tools.bench import own_salts
from redraft.tools.prompts import PromptCase
from redraft.tools.race import Timing, race

NEIGHBOURS = 3  # that share a batch with the timed request


def question(text, schema):
    content = (
        f"{text}\n\nExtract the facts as JSON with the keys {', '.join(schema['properties'])}."
    )
    return [{"role": "user", "content": content}]


def contender(core, *, constrained=False, tree_size=None, neighbours=()):
    """A function that times one task, whose number it is given in place of a prompt.

    `neighbours` has an entry for each other request of the batch: whether that one is constrained.
    """

    salts = own_salts()

    def start(task, params, is_constrained, salt):
        text, schema = TASKS[task % len(TASKS)]
        json_schema = schema if is_constrained else None
        params = replace(params, tree_size=tree_size, json_schema=json_schema)
        request = make_request(question(text, schema), params, core.manifest, core.tokenizer)
        return core.add(replace(request, salt=salt))

    def run(prompt, params):
        (task,) = prompt
        streams = [
            start(task + offset, params, is_constrained, salt=uuid4().bytes)
            for offset, is_constrained in enumerate(neighbours, start=1)
        ]
        timed = start(task, params, constrained, next(salts))
        streams.append(timed)
        while timed.chunk_count == 0:
            core.step()

        # It is timed only while all the requests run, so that the batches are alike.
        started = time.perf_counter()
        steps = 0
        while not any(stream.done for stream in streams):
            core.step()
            steps += 1
        seconds = time.perf_counter() - started

        if constrained and timed.finished:
            completion = timed.completion()
            if completion.finish_reason == "stop":
                _, schema = TASKS[task]
                jsonschema.validate(json.loads(completion.text), schema)
        for stream in streams:
            core.abort(stream)
        core.step()
        tokens = [token for chunk in timed.chunks() for token in chunk.token_ids]
        return Timing(tokens, steps, 0.0, seconds)

    return run


def main():
    arguments = parser_for(__doc__).parse_args()
    core = opened(arguments, "fp32")
    params = redraft.SamplingParams(max_tokens=arguments.max_tokens)
    cases = [PromptCase("all", [task]) for task in range(0, len(TASKS), arguments.every)]
    alone = {
        "constrained, plain": contender(core, constrained=True, tree_size=1),
        "constrained": contender(core, constrained=True),
        "unconstrained": contender(core),
    }
    in_a_batch = {
        f"beside {NEIGHBOURS} unconstrained": contender(core, neighbours=[False] * NEIGHBOURS),
        f"beside {NEIGHBOURS} constrained": contender(core, neighbours=[True] * NEIGHBOURS),
    }
    print_results(race(alone, cases, params, Reporter()))
    print_results(race(in_a_batch, cases, replace(params, max_tokens=32), Reporter()))


if __name__ == "__main__":
    main()
