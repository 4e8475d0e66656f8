"""`make bench`: our engines against llama.cpp and OpenVINO GenAI, greedy at batch 1, in one run."""

import re
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

import redraft
from benchmarks import llama_cpp
from benchmarks.common import cases_for, gguf_file, opened, parser_for
from benchmarks.openvino_peer import timed_openvino
from redraft.cli.bench import print_results
from redraft.progress import Reporter
from redraft.runtime.worker.cores import usable_cores
from redraft.tools.bandwidth import measure_bandwidth
from redraft.tools.bench import timed
from redraft.tools.race import race

# For each precision: our engine's options, and the peers' files.
CLASSES = {"fp32": ({}, ("F16", "BF16")), "int8": ({"quantize": "int8"}, ("Q8_0",))}
_LONG_TEXT = Path(__file__).parents[1] / "LICENSE"


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--context", type=int, default=0, help="Tokens before each prompt.")
    parser.add_argument("--only", choices=CLASSES, help="Race in one precision.")
    parser.add_argument("--no-openvino", action="store_true")
    arguments, contenders, rivals = parser.parse_args(), {}, {}
    with ExitStack() as stack:
        for name in [arguments.only] if arguments.only else CLASSES:
            options, files = CLASSES[name]
            core = stack.enter_context(closing(opened(arguments, name, **options)))
            if not contenders:
                contenders[f"redraft {name}, plain"] = timed(core, 1)
            models = [gguf_file(arguments, core, precision) for precision in files]
            peers, instruction_sets = _llama_servers(stack, models)
            if not arguments.no_openvino:
                peers[f"OpenVINO {files[0]}"] = timed_openvino(models[0])  # which reads no BF16
            contenders |= {f"redraft {name}": timed(core, None), **peers}
            rivals[f"redraft {name}"] = [*peers]
        before = core.tokenizer.encode(_LONG_TEXT.read_text())[: arguments.context]
        cases = [c._replace(tokens=before + c.tokens) for c in cases_for(arguments, core)]
        params = redraft.SamplingParams(max_tokens=arguments.max_tokens)
        results = race(contenders, cases, params, Reporter(), measure_bandwidth(core.device))
    print_results(results)
    processor = re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[1]
    print(f"{processor}, {usable_cores()} threads. llama.cpp uses {' '.join(instruction_sets)}.")
    print(f"The median prompt has {median(len(case.tokens) for case in cases):.0f} tokens.")
    for ours, peers in rivals.items():
        for runtime in ("llama.cpp", "OpenVINO"):
            if own := [peer for peer in peers if runtime in peer]:
                _compare(results.contenders, ours, own)


def _llama_servers(stack, models):
    found = {}
    for model in models:
        for suffix, flags in (("", ()), (", n-grams", llama_cpp.NGRAMS)):
            url, instruction_sets = stack.enter_context(llama_cpp.llama_server(model, *flags))
            found[f"llama.cpp {model.stem}{suffix}"] = llama_cpp.timed_llama(url)
    return found, instruction_sets


def _compare(figures, ours, peers):
    writer = max(peers, key=lambda peer: figures[peer].tokens_per_second)
    reader = min(peers, key=lambda peer: figures[peer].time_to_first_token)
    writing = figures[ours].tokens_per_second / figures[writer].tokens_per_second
    reading = figures[reader].time_to_first_token / figures[ours].time_to_first_token
    print(f"{ours} writes {writing:.2f} times as fast as {writer},", end=" ")
    print(f"and reads a prompt {reading:.2f} times as fast as {reader}.")


if __name__ == "__main__":
    main()
