"""The arguments and the engines that several benchmarks share."""

import argparse
import hashlib
import subprocess
from pathlib import Path

import redraft
from benchmarks.llama_cpp_build import compiled_quantizer
from redraft.runtime.core import EngineCore
from redraft.tools.prompts import load_cases
from redraft.tools.reference import find_checkpoint

ENGINES = Path("engines/bench")


def smollm2(size):
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


MODEL = smollm2("135M")


def parser_for(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompts", type=Path, help="Default: four of ours.")
    parser.add_argument("--every", type=int, default=1, help="Take every n-th prompt.")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--engines", type=Path, default=ENGINES, help="They are kept.")
    return parser


def built(arguments, name, **options):
    """An engine's folder, from an earlier run if there was one."""
    folder = arguments.engines / Path(arguments.model).name / name
    return folder if folder.exists() else redraft.build(arguments.model, folder, **options)


def results_folder(arguments):
    """Where a long run saves its results, so that it can go on. Other prompts get another."""
    prompts = arguments.prompts.read_bytes() if arguments.prompts else b""
    folder = arguments.engines / f"results-{hashlib.sha256(prompts).hexdigest()[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def opened(arguments, name, **options):
    return EngineCore.open(built(arguments, name, **options))


def gguf_file(arguments, core, precision):
    path = arguments.engines / Path(arguments.model).name / f"{precision}.gguf"
    if path.exists():
        return path
    partial = path.with_suffix("")
    if precision.startswith("Q4"):
        command = [compiled_quantizer(), gguf_file(arguments, core, "BF16"), partial, precision]
        subprocess.run(command, check=True, capture_output=True)
    else:
        from benchmarks.gguf_writer import write_gguf

        write_gguf(find_checkpoint(core.manifest, None), partial, precision)
    return partial.rename(path)


def cases_for(arguments, core):
    return load_cases(arguments.prompts, core.manifest, core.tokenizer)[:: arguments.every]
