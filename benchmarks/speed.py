"""Every race against llama.cpp in docs/performance.md, with their plot.

It takes over an hour on two cores. Each race's outcome is saved as it ends, so a second run goes on
from there. Delete the engines' folder to begin again.
"""

import json
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.common import results_folder, smollm2
from benchmarks.race import OURS, Outcome, machine, race_class, race_parser
from redraft.cli.common import print_table

LONG_CONTEXT = 1500
_BITS = {"fp32": "16 bits", "none": "16 bits, plain", "int8": "8 bits", "int4": "4 bits"}


class Row(NamedTuple):
    size: str
    precision: str  # one of the race's classes
    every: int = 1  # it takes at most every n-th prompt
    context: int = 0

    @property
    def title(self):
        after = f", after {self.context:,} tokens" if self.context else ""
        return f"{self.size}, {_BITS[self.precision]}{after}"


_PRECISIONS = ("fp32", "int8", "int4")
ROWS = [
    *(Row("135M", precision) for precision in ("fp32", "none")),
    *(Row("360M", precision) for precision in _PRECISIONS),
    *(Row("360M", precision, every=27, context=LONG_CONTEXT) for precision in _PRECISIONS),
    *(Row("1.7B", precision, every=20) for precision in _PRECISIONS),
]


def outcome_of(row, arguments):
    every = max(row.every, arguments.every)
    name = f"{row.size}-{row.precision}-{row.context}-{every}-{arguments.max_tokens}"
    saved = results_folder(arguments) / f"{name}.json"
    if not saved.exists():
        print(f"{row.title}:")
        changes = {
            "model": smollm2(row.size),
            "every": every,
            "context": row.context,
            "openvino": arguments.openvino and row.size == "135M",
        }
        outcome = race_class(Namespace(**vars(arguments) | changes), row.precision)
        saved.write_text(json.dumps(outcome))
    return Outcome(*json.loads(saved.read_text()))


def print_outcomes(outcomes):
    rows = [("", "Prompts", OURS, "Tokens/step", "Fastest peer", "Its speed", "Ratio", "Reading")]
    for row, outcome in outcomes.items():
        rows.append(
            (
                row.title,
                str(outcome.prompts),
                f"{outcome.speeds[OURS]:.1f}",
                f"{outcome.tokens_per_step:.2f}",
                outcome.fastest_peer,
                f"{outcome.speeds[outcome.fastest_peer]:.1f}",
                f"{outcome.ratio:.2f}",
                ", ".join(f"{ratio:.2f} ({file})" for file, ratio in outcome.reading.items()),
            )
        )
    print_table(f"Tokens/s on {machine()}", rows)


def plot(outcomes, path):
    chart = Figure(figsize=(7.5, 1.2 + 0.42 * len(outcomes)), layout="constrained")
    axes = chart.subplots()
    places = range(len(outcomes))
    ours = [outcome.speeds[OURS] for outcome in outcomes.values()]
    peers = [outcome.speeds[outcome.fastest_peer] for outcome in outcomes.values()]
    bandwidth = max(outcome.bandwidth for outcome in outcomes.values())
    limits = [bandwidth / outcome.step_bytes for outcome in outcomes.values()]
    axes.barh([place - 0.18 for place in places], ours, height=0.36, label=OURS)
    axes.barh([place + 0.18 for place in places], peers, height=0.36, label="the fastest peer")
    axes.plot(limits, places, "k|", markersize=20, label="memory's limit for our plain decoding")
    axes.set_yticks(places, [row.title for row in outcomes])
    axes.invert_yaxis()
    axes.set_xlabel("Tokens per second")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        chart.legend(loc="outside upper center", ncols=3, frameon=False)
        chart.savefig(path)


def main():
    parser = race_parser(__doc__)
    parser.add_argument("--sizes", nargs="+", default=["135M", "360M", "1.7B"])
    parser.add_argument("--no-long-context", dest="long_context", action="store_false")
    parser.add_argument("--plot", type=Path, default=Path("docs/speed.svg"))
    arguments = parser.parse_args()
    rows = [row for row in ROWS if row.size in arguments.sizes]
    rows = [row for row in rows if arguments.long_context or not row.context]
    outcomes = {row: outcome_of(row, arguments) for row in rows}
    print_outcomes(outcomes)
    plot(outcomes, arguments.plot)


if __name__ == "__main__":
    main()
