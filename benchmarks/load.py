"""Eight clients with mixed prompt lengths, from guidellm, against our server and llama.cpp's.

It needs `pip install guidellm`, whose command GUIDELLM may name. The load is bounded, and goes only
to the servers that this starts on the loopback address. They take turns at each round's prompts.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from benchmarks.common import built, gguf_file, opened, parser_for
from benchmarks.llama_cpp import NGRAMS, llama_server, server_process
from redraft.cli.common import print_table
from redraft.progress import Reporter

CLIENTS = 8
# A normal distribution, cut at both ends.
PROMPTS = "prompt_tokens=256,prompt_tokens_stdev=300,prompt_tokens_min=16,prompt_tokens_max=1200"


def run_guidellm(program, url, arguments, seed):
    """Return guidellm's record of each request."""
    greedy = {"body": {"temperature": 0}}
    backend = {"kind": "openai_http", "target": url, "http2": False, "extras": greedy}
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.json")
        options = {
            "--backend": json.dumps(backend),
            "--profile": f"kind=concurrent,streams={CLIENTS}",
            "--constraint": f"kind=max_requests,count={arguments.requests}",
            "--tokenizer": f"kind=huggingface_auto,model={arguments.model}",
            "--data": f"kind=synthetic_text,{PROMPTS},output_tokens={arguments.max_tokens}",
            "--seed": f"kind=static,value={seed}",
            "--output": f"kind=json,path={report}",
        }
        words = [word for option in options.items() for word in option]
        ran = subprocess.run(
            [program, "run", "--disable-console", *words], capture_output=True, text=True
        )
        if ran.returncode:
            raise SystemExit(f"guidellm failed:\n{ran.stderr}")
        (benchmark,) = json.loads(report.read_text())["benchmarks"]
    answered = benchmark["requests"]["successful"]
    if len(answered) < arguments.requests:
        raise SystemExit(f"{url} answered only {len(answered)} of {arguments.requests} requests.")
    return answered


def summary(rounds):
    """The output tokens a second, and the median and 95th percentile of the first token's time."""
    requests = [request for records in rounds for request in records]
    tokens = sum(request["output_tokens"] for request in requests)
    seconds = 0
    for records in rounds:
        started = min(request["request_start_time"] for request in records)
        seconds += max(request["request_end_time"] for request in records) - started
    waits = np.percentile([request["time_to_first_token_ms"] for request in requests], [50, 95])
    return f"{tokens / seconds:.1f}", *(f"{wait:,.0f}" for wait in waits)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--requests", type=int, default=24, help="In each round.")
    arguments = parser.parse_args()
    program = os.environ.get("GUIDELLM") or shutil.which("guidellm")
    if program is None:
        raise SystemExit("This needs guidellm. Run pip install guidellm.")
    with closing(opened(arguments, "fp32")) as core:
        peers = {precision: gguf_file(arguments, core, precision) for precision in ("F16", "BF16")}

    results = defaultdict(list)
    with ExitStack() as stack:
        ours = server_process(sys.executable, "-m", "redraft", "serve", built(arguments, "fp32"))
        urls = {"redraft": stack.enter_context(ours)}
        for precision, gguf in peers.items():
            url, _ = stack.enter_context(llama_server(gguf, users=CLIENTS))
            urls[f"llama.cpp {precision}"] = url
        url, _ = stack.enter_context(llama_server(peers["BF16"], *NGRAMS, users=CLIENTS))
        urls["llama.cpp BF16, n-grams"] = url
        with Reporter().task("Timing", arguments.rounds * len(urls)) as advance:
            for seed in range(arguments.rounds):
                for name in reversed(urls) if seed % 2 else urls:
                    results[name].append(run_guidellm(program, urls[name], arguments, seed))
                    advance(1)

    rows = [("", "Tokens/s", "First token, median ms", "95th percentile")]
    rows += [(name, *summary(rounds)) for name, rounds in results.items()]
    print_table(f"{CLIENTS} clients", rows)


if __name__ == "__main__":
    main()
