"""Where speculation could lose: an untrained drafter, an empty table and a full batch.

It also shows what a large max_seq_len costs. The two engines of a case take turns step by step, so
that a drift in the machine's speed favours neither.
"""

import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import torch

import redraft
from benchmarks.common import built, cases_for, parser_for
from redraft.checkpoints.drafters.provenance import Provenance
from redraft.checkpoints.drafters.redrafter_files import save_drafter
from redraft.cli.common import print_table
from redraft.format.manifest import Manifest
from redraft.models.spec import from_json
from redraft.progress import Reporter
from redraft.runtime.core import EngineCore
from redraft.runtime.request import Request
from redraft.tools.bench import own_salts

_WARM_UP_PROMPTS = 8


class Side(NamedTuple):
    folder: Path
    tree_size: int | None = None


class Contender:
    """An engine, with the tokens that it has written and the time that its steps took."""

    def __init__(self, core, tree_size):
        self.core = core
        self.tree_size = tree_size
        self.salts = own_salts()
        self.streams = []
        self.tokens = 0
        self.seconds = 0

    def start(self, prompts, max_tokens):
        self.core.reset_prefix_cache()
        params = redraft.SamplingParams(
            max_tokens=max_tokens, tree_size=self.tree_size, ignore_eos=True
        )
        salt = next(self.salts)
        self.streams = [self.core.add(Request(prompt, params, salt=salt)) for prompt in prompts]
        self.tokens += len(prompts) * max_tokens

    def progress(self):
        return sum(stream.chunk_count for stream in self.streams)

    def step(self):
        started = time.perf_counter()
        self.core.step()
        self.seconds += time.perf_counter() - started


def run_in_turns(contenders, prompts, max_tokens):
    for contender in contenders:
        contender.start(prompts, max_tokens)
    while busy := [contender for contender in contenders if contender.core.stats().busy]:
        min(busy, key=Contender.progress).step()


def speeds(title, sides, prompts, batch_size, max_tokens):
    """Each side's tokens a second, with the time that it takes to read the prompts."""
    starts = range(0, len(prompts) - batch_size + 1, batch_size)
    batches = [prompts[start : start + batch_size] for start in starts]
    if not batches:
        raise SystemExit(f"This needs {2 * batch_size} prompts. Give more with --prompts.")
    with ExitStack() as stack, Reporter().task(title, len(batches)) as advance:
        contenders = [
            Contender(stack.enter_context(closing(EngineCore.open(folder))), tree_size)
            for folder, tree_size in sides
        ]
        run_in_turns(contenders, batches[0][:_WARM_UP_PROMPTS], max_tokens=8)
        for contender in contenders:
            contender.tokens = contender.seconds = 0
        for batch in batches:
            run_in_turns(contenders, batch, max_tokens)
            advance(1)
    return [contender.tokens / contender.seconds for contender in contenders]


def with_untrained_drafter(arguments, like):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        drafter = from_json(Manifest.read(like).step["drafter"]).build()
        save_drafter(drafter, Path(folder), Provenance(), compact=True)
        return built(arguments, "untrained", drafter=folder)


def main():
    arguments = parser_for(__doc__).parse_args()
    default = built(arguments, "fp32")
    untrained = with_untrained_drafter(arguments, like=default)
    recycling = built(arguments, "ngram", drafter="ngram")
    short = built(arguments, "512", max_seq_len=512)
    with closing(EngineCore.open(default)) as core:
        prompts = [case.tokens for case in cases_for(arguments, core)]
        full = core.manifest.max_batch_size

    def against_plain(folder):
        return Side(folder), Side(folder, tree_size=1)

    tokens = arguments.max_tokens
    cases = {
        "A drafter with random weights": (against_plain(untrained), prompts[::4], 1, tokens),
        "Recycling, in short answers": (against_plain(recycling), prompts[::2], 1, 16),
        f"Batches of {full}": (against_plain(default), prompts[::2], full, tokens),
        f"Batches of {full}, recycling": (against_plain(recycling), prompts[::2], full, tokens),
        "A batch that is kept full": (against_plain(default), prompts, len(prompts), tokens),
        "The default max_seq_len": ((Side(default, 1), Side(short, 1)), prompts[::4], 1, 32),
    }
    rows = [("", "Tokens/s", "The baseline's", "Ratio")]
    for title, case in cases.items():
        speed, baseline = speeds(title, *case)
        rows.append((title, f"{speed:.1f}", f"{baseline:.1f}", f"{speed / baseline:.2f}"))
    print_table("Worst cases", rows)


if __name__ == "__main__":
    main()
