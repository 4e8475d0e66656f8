"""Our fp32 and int8 engines against llama.cpp's server at F32 and Q8_0, on the same threads.

llama.cpp is timed by its own clock, so HTTP costs it nothing. Needs llama-server on the PATH.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path
from socket import create_server

from gguf_writer import write_gguf

import redraft
from redraft.cli.bench import print_results
from redraft.progress import Reporter
from redraft.runtime.cores import usable_cores
from redraft.runtime.engine import internals
from redraft.tools.bench import Timing, race, timed
from redraft.tools.prompts import load_cases
from redraft.tools.reference import find_checkpoint

LOOPBACK = "127.0.0.1"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def llama_server(model_file):
    with create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    flags = (
        f"--host {LOOPBACK} --port {port} --threads {usable_cores()} --ctx-size 2048 --parallel 1"
    )
    url = f"http://{LOOPBACK}:{port}"

    def run(prompt, params):
        greedy = {"temperature": 0, "top_k": 1, "cache_prompt": False, "return_tokens": True}
        body = json.dumps({"prompt": prompt, "n_predict": params.max_tokens, **greedy}).encode()
        with DIRECT.open(f"{url}/completion", body) as response:
            answer = json.load(response)
        tokens, clock = answer["tokens"], answer["timings"]
        return Timing(
            tokens, len(tokens) - 1, clock["prompt_ms"] / 1e3, clock["predicted_ms"] / 1e3
        )

    command = ["llama-server", "--model", model_file, *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not is_up(url):
                if server.poll() is not None:
                    raise SystemExit(f"llama-server stopped with status {server.returncode}.")
                time.sleep(0.2)
            yield run
        finally:
            server.terminate()


def is_up(url):
    try:
        DIRECT.open(f"{url}/health").close()
    except OSError:
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fp32", type=Path, help="an fp32 engine")
    parser.add_argument("int8", type=Path, help="the same model's int8 engine")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--every", type=int, default=1)
    arguments = parser.parse_args()
    if shutil.which("llama-server") is None:
        raise SystemExit("llama-server is not on the PATH. conda-forge has it, as llama.cpp.")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for precision, name, folder in (
            ("F32", "fp32", arguments.fp32),
            ("Q8_0", "int8", arguments.int8),
        ):
            engine = stack.enter_context(redraft.Engine(folder))
            parts = internals(engine)
            write_gguf(find_checkpoint(parts.manifest, None), scratch / precision, precision)
            contenders = {
                f"llama.cpp {precision}": stack.enter_context(llama_server(scratch / precision)),
                f"redraft {name}": timed(engine, None),
            }
            cases = load_cases(arguments.prompts, parts.manifest, parts.tokenizer)[
                :: arguments.every
            ]
            print_results(
                race(contenders, cases, redraft.SamplingParams(max_tokens=128), Reporter())
            )


if __name__ == "__main__":
    main()
