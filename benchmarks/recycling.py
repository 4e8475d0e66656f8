"""Tokens a step with token recycling, at fixed sizes of tree. Nothing here is timed.

Each run opens the engine anew, so its table starts empty, and it sees each prompt once, in order.
"""

from contextlib import closing

import redraft
from benchmarks.common import built, cases_for, parser_for
from redraft.cli.common import print_table
from redraft.progress import Reporter
from redraft.runtime.core import EngineCore
from redraft.tools.driving import complete

FIRST = 10  # prompts, which show what the table gives while it is nearly empty


def tokens_per_step(all_stats):
    decoded = sum(stats.completion_tokens - 1 for stats in all_stats)
    return f"{decoded / sum(stats.steps for stats in all_stats):.2f}"


def main():
    parser = parser_for(__doc__)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--nodes", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--temperature", type=float, default=0)
    arguments = parser.parse_args()
    folder = built(arguments, "32-nodes", max_nodes=32)
    rows = [("Nodes", "All the prompts", f"The first {FIRST}")]
    for nodes in arguments.nodes:
        with closing(EngineCore.open(folder)) as core:
            cases = cases_for(arguments, core)
            all_stats = []
            with Reporter().task(f"{nodes} nodes", len(cases)) as advance:
                for seed, case in enumerate(cases):
                    params = redraft.SamplingParams(
                        max_tokens=arguments.max_tokens,
                        temperature=arguments.temperature,
                        seed=seed,
                        tree_size=nodes,
                    )
                    all_stats.append(complete(core, case.tokens, params).stats)
                    advance(1)
        rows.append((str(nodes), tokens_per_step(all_stats), tokens_per_step(all_stats[:FIRST])))
    print_table(f"Tokens per step, on {len(cases)} prompts", rows)


if __name__ == "__main__":
    main()
