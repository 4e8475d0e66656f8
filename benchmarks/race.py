"""`make bench`: our engines against llama.cpp and OpenVINO GenAI, greedy at batch 1.

Each precision has a race of its own. With many prompts, the peers first run a heat on a few, and
only the fastest goes on to meet us on them all.
"""

import re
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import redraft
from benchmarks import llama_cpp
from benchmarks.common import cases_for, gguf_file, opened, parser_for
from benchmarks.openvino_peer import timed_openvino
from redraft.cli.bench import print_results
from redraft.progress import Reporter
from redraft.runtime.worker.cores import usable_cores
from redraft.tools.bandwidth import measure_bandwidth, step_bytes
from redraft.tools.bench import timed
from redraft.tools.race import race

OURS = "redraft"
_HEAT_PROMPTS = 4
_READING_PROMPTS = 10
_LONG_TEXT = Path(__file__).parents[1] / "LICENSE"


class RaceClass(NamedTuple):
    options: dict  # of our engine
    files: tuple[str, ...]  # the precisions of the peers' files
    speculates: bool = True


CLASSES = {
    "fp32": RaceClass({}, ("F16", "BF16")),
    "none": RaceClass({"drafter": "none"}, ("F16", "BF16"), speculates=False),
    "int8": RaceClass({"quantize": "int8"}, ("Q8_0",)),
    "int4": RaceClass({"quantize": "int4"}, ("Q4_0", "Q4_K_M")),
}


class Outcome(NamedTuple):
    prompts: int
    speeds: dict[str, float]  # in tokens a second, of ours and of each peer in the final
    tokens_per_step: float
    reading: dict[str, float]  # by the peer's file, how many times as fast we read a prompt
    bandwidth: float  # of the memory, in bytes a second
    step_bytes: int  # that one of our steps must read

    @property
    def fastest_peer(self):
        return max((name for name in self.speeds if name != OURS), key=self.speeds.get)

    @property
    def ratio(self):
        return self.speeds[OURS] / self.speeds[self.fastest_peer]


def race_class(arguments, name):
    options, files, speculates = CLASSES[name]
    params = redraft.SamplingParams(max_tokens=arguments.max_tokens)
    with ExitStack() as stack:
        core = stack.enter_context(closing(opened(arguments, name, **options)))
        models = [gguf_file(arguments, core, precision) for precision in files]
        peers = _llama_servers(stack, models, speculates)
        if arguments.openvino and name in ("fp32", "int8"):
            peers[f"OpenVINO {files[0]}"] = timed_openvino(models[0])  # which reads no BF16
        readers = {f"llama.cpp {file}": peers[f"llama.cpp {file}"] for file in files}
        before = core.tokenizer.encode(_LONG_TEXT.read_text())[: arguments.context]
        cases = [case._replace(tokens=before + case.tokens) for case in cases_for(arguments, core)]

        has_heat = len(cases) > _HEAT_PROMPTS
        if has_heat:
            heat = race(peers, _spread(cases, _HEAT_PROMPTS), params, Reporter())
            print_results(heat)
            winner = max(peers, key=lambda peer: heat.contenders[peer].tokens_per_second)
            peers = {winner: peers[winner]}
        bandwidth = measure_bandwidth(core.device)
        final = race({**peers, OURS: timed(core, None)}, cases, params, Reporter(), bandwidth)
        print_results(final)

        read = final
        if not readers.keys() <= peers.keys():
            some_cases = _spread(cases, _READING_PROMPTS)
            one_token = replace(params, max_tokens=1)
            read = race({**readers, OURS: timed(core, None)}, some_cases, one_token, Reporter())
        mean_context = sum(len(case.tokens) for case in cases) // len(cases)
        bytes_read = step_bytes(core.manifest, mean_context + arguments.max_tokens // 2)

    waits = {name: figures.time_to_first_token for name, figures in read.contenders.items()}
    return Outcome(
        prompts=len(cases),
        speeds={name: figures.tokens_per_second for name, figures in final.contenders.items()},
        tokens_per_step=final.contenders[OURS].tokens_per_step,
        reading={file: waits[f"llama.cpp {file}"] / waits[OURS] for file in files},
        bandwidth=bandwidth,
        step_bytes=bytes_read,
    )


def machine():
    processor = re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[1]
    return f"{processor}, {usable_cores()} threads"


def race_parser(description):
    parser = parser_for(description)
    parser.add_argument("--context", type=int, default=0, help="Tokens before each prompt.")
    parser.add_argument("--no-openvino", dest="openvino", action="store_false")
    return parser


def _llama_servers(stack, models, speculates):
    variants = {"": (), ", n-grams": llama_cpp.NGRAMS} if speculates else {"": ()}
    servers = {}
    for model in models:
        for suffix, flags in variants.items():
            url, _ = stack.enter_context(llama_cpp.llama_server(model, *flags))
            servers[f"llama.cpp {model.stem}{suffix}"] = llama_cpp.timed_llama(url)
    return servers


def _spread(cases, count):
    return cases[:: max(len(cases) // count, 1)][:count]


def main():
    parser = race_parser(__doc__)
    parser.add_argument("--only", choices=CLASSES, action="append", help="Race in this precision.")
    arguments = parser.parse_args()
    for name in arguments.only or CLASSES:
        outcome = race_class(arguments, name)
        reading = [
            f"{ratio:.2f} times as fast as {file}" for file, ratio in outcome.reading.items()
        ]
        print(
            f"{name}: redraft writes {outcome.ratio:.2f} times as fast as {outcome.fastest_peer},"
        )
        print(f"and reads a prompt {' and '.join(reading)}.")
    print(machine())


if __name__ == "__main__":
    main()
