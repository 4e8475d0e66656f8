"""Vary each constant of the speculation policy, on simulated machines and drafters.

Each figure is the policy's speed as a share of the best fixed choice's, averaged over seeds.
"""

import tempfile
from pathlib import Path
from statistics import mean

from redraft.format.manifest import Manifest
from redraft.runtime.speculation import payoffs
from tests.support import engines, tiny
from tests.support.simulation import Simulation, host_drafters_speedup

SEEDS = range(4)
SPELL = 150  # steps
# The cost of a node, and the drafter's honesty in each spell: the share of the tokens that its
# scores promise which are in fact accepted.
MACHINES = {
    "GPU": (0.005, [1] * 4),
    "CPU": (0.06, [1] * 4),
    "dear nodes": (0.25, [1] * 4),
    "wrong drafter": (0.06, [0] * 4),
    "changing text": (0.06, [1, 0, 1, 0.3]),
}
# The cost of a call, its agreement, and the speed-up of the best fixed length.
HOST_DRAFTERS = {"good draft model": (0.1, 0.8, 2.04), "bad draft model": (0.8, 0.4, 1)}


def speedups_by_spell(manifest, node_cost, honesties, tree_size=None):
    """The mean speed-up in each spell, as one request goes through the spells in turn."""
    runs = [Simulation(manifest, node_cost, tree_size, seed) for seed in SEEDS]
    return [mean(run.speedup(honesty, steps=SPELL) for run in runs) for honesty in honesties]


def best_fixed_speedup(manifest, node_cost, honesties):
    """The sum over the spells, if each had the fixed tree size that is best for it."""
    by_size = [speedups_by_spell(manifest, node_cost, honesties, size) for size in range(1, 9)]
    return sum(max(spell) for spell in zip(*by_size, strict=True))


def build_manifests():
    """The manifests of an engine with a drafter in its graph, and of one with none there."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = tiny.random_model()
        checkpoint = tiny.save(model, folder / "model")
        drafter = tiny.save_bigram_drafter(model, folder / "drafter")
        in_graph = Manifest.read(engines.build(checkpoint, folder / "engine", "torch", drafter))
        on_host = Manifest.read(engines.build(checkpoint, folder / "engine", "torch", "ngram"))
    return in_graph, on_host


def shares_of_the_best(in_graph, on_host, best_by_machine):
    shares = []
    for name, (node_cost, honesties) in MACHINES.items():
        speedup = sum(speedups_by_spell(in_graph, node_cost, honesties))
        shares.append(speedup / best_by_machine[name])
    for call_cost, agreement, best in HOST_DRAFTERS.values():
        runs = [host_drafters_speedup(on_host, call_cost, agreement, seed=seed) for seed in SEEDS]
        shares.append(mean(runs) / best)
    return shares


def main():
    in_graph, on_host = build_manifests()
    best_by_machine = {
        name: best_fixed_speedup(in_graph, node_cost, honesties)
        for name, (node_cost, honesties) in MACHINES.items()
    }
    print(f"{'':22}", *MACHINES, *HOST_DRAFTERS, "mean", sep=" | ")
    for constant in ("MEMORY", "PROBE_SHARE", "EXPLORE_EVERY"):
        default = getattr(payoffs, constant)
        for factor in (0.25, 0.5, 1, 2, 4):
            value = factor * default
            setattr(payoffs, constant, value)
            shares = shares_of_the_best(in_graph, on_host, best_by_machine)
            figures = [f"{share:.3f}" for share in (*shares, mean(shares))]
            print(f"{constant:14} {value:<7g}", *figures)
        setattr(payoffs, constant, default)


if __name__ == "__main__":
    main()
