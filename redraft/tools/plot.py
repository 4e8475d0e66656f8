"""A benchmark's speeds against the size of the tree, as a picture."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from redraft.errors import OptionError
from redraft.format.paths import user_path, writing
from redraft.tools.race import RaceResults

_SUFFIXES = (".svg", ".png")


def check_plottable(path: Path) -> None:
    """Refuse a plot that could not be saved. Call this before the timing, which is long."""
    if find_spec("matplotlib") is None:
        raise OptionError("--plot needs matplotlib. Run pip install 'redraft[plot]'")
    path = user_path(path)
    if path.suffix.lower() not in _SUFFIXES:
        raise OptionError(f"--plot must end in {' or '.join(_SUFFIXES)}, not {path.name}.")
    must_be_writable = path if path.exists() else path.parent
    if path.is_dir() or not os.access(must_be_writable, os.W_OK):
        raise OptionError(f"Cannot write {path}. Choose a file in a folder that you can write to.")


def plot_speeds(results: RaceResults, tree_sizes: Mapping[str, int], path: Path) -> None:
    """Draw the contenders in `tree_sizes` as a curve, and each other one as a horizontal line."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figures_by_size = {}
    other_speeds = {}
    for name, figures in results.contenders.items():
        if name in tree_sizes:
            figures_by_size[tree_sizes[name]] = figures
        else:
            other_speeds[name] = figures.tokens_per_second
    sizes = sorted(figures_by_size)
    speeds = [figures_by_size[size].tokens_per_second for size in sizes]
    tick_labels = [f"{size}\n({figures_by_size[size].tokens_per_step:.2f})" for size in sizes]
    fastest = max(figures.tokens_per_second for figures in results.contenders.values())

    chart = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = chart.subplots()
    axes.plot(sizes, speeds, "o-", label="a fixed tree size")
    for colour, (name, speed) in enumerate(other_speeds.items(), start=1):
        axes.axhline(speed, color=f"C{colour}", linestyle="--", label=name)
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, tick_labels)
    axes.set(xlabel="Nodes in the tree (and tokens per step)", ylabel="Tokens per second")
    axes.set_ylim(0, 1.1 * fastest if fastest else 1)
    axes.spines[["top", "right"]].set_visible(False)

    path = user_path(path)
    with rc_context({"svg.fonttype": "none", "text.parse_math": False}):
        chart.legend(loc="outside right center", frameon=False)
        with writing(path, "--plot", OptionError):
            chart.savefig(path)
