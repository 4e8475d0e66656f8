"""What quantizing costs: the KL divergence from the fp32 model, and the bytes, of each format.

Our engines run as they are. llama.cpp's files are widened to fp32 and run by transformers, which
spares them the rounding of activations that llama.cpp adds.
"""

from contextlib import closing

import torch
from transformers import AutoModelForCausalLM

import redraft
from benchmarks.common import cases_for, gguf_file, opened, parser_for
from benchmarks.race import CLASSES
from redraft.cli.common import print_table
from redraft.progress import Reporter
from redraft.quiet import quiet_libraries
from redraft.runtime.request import Request
from redraft.tools.bandwidth import step_bytes
from redraft.tools.driving import score


def answered_texts(arguments, core):
    """Each prompt with its greedy answer, and how long that answer is."""
    prompts = [case.tokens for case in cases_for(arguments, core)]
    params = redraft.SamplingParams(max_tokens=arguments.max_tokens)
    streams = [core.add(Request(prompt, params)) for prompt in prompts]
    while core.stats().busy:
        core.step()
    answers = [stream.completion().token_ids for stream in streams]
    return [
        (prompt + answer[:-1], len(answer)) for prompt, answer in zip(prompts, answers, strict=True)
    ]


def engine_logprobs(core, texts):
    return torch.cat([score(core, text).logits[-count:] for text, count in texts]).log_softmax(1)


@torch.inference_mode()
def gguf_logprobs(path, texts):
    with quiet_libraries():
        model = AutoModelForCausalLM.from_pretrained(
            path.parent, gguf_file=path.name, dtype=torch.float32
        )
    logits = [model(torch.tensor([text]), logits_to_keep=count).logits[0] for text, count in texts]
    return torch.cat(logits).log_softmax(1)


def compare(arguments, precisions):
    """Rows of a format's name, its megabytes, its divergence and its top-1 agreement."""
    with closing(opened(arguments, "fp32")) as core:
        texts = answered_texts(arguments, core)
        expected = engine_logprobs(core, texts)

    def row(name, size, logprobs):
        divergence = (expected.exp() * (expected - logprobs)).sum(1).mean()
        agreement = (expected.argmax(1) == logprobs.argmax(1)).float().mean()
        return name, f"{size / 1e6:,.0f}", f"{divergence:.4f}", f"{agreement:.1%}"

    rows = []
    with Reporter().task("Scoring", len(precisions)) as advance:
        for name in precisions:
            options, files, _ = CLASSES[name]
            with closing(opened(arguments, name, **options)) as core:
                size = step_bytes(core.manifest, context=0)
                rows.append(row(f"redraft {name}", size, engine_logprobs(core, texts)))
                paths = [gguf_file(arguments, core, file) for file in files]
            rows += [
                row(path.stem, path.stat().st_size, gguf_logprobs(path, texts)) for path in paths
            ]
            advance(1)
    header = ("", "MB that a step reads", "KL divergence", "Top-1 agreement")
    print_table(f"{len(expected)} tokens of answers", [header, *rows])


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--only", choices=("int8", "int4"), action="append")
    arguments = parser.parse_args()
    compare(arguments, arguments.only or ("int8", "int4"))


if __name__ == "__main__":
    main()
