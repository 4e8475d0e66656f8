"""Capturing CUDA graphs before the first request, so that every step finds one to replay."""

from redraft.progress import Reporter
from redraft.runtime.worker.runner import Runner
from redraft.runtime.worker.shapes import Kind, Padding, Shape, Stages, powers_of_two, round_up

_COMMON_CONTEXT = 1024
_MOST_NODES = 512  # in a whole batch. Larger steps are compute-bound, and seldom chosen


def warm_up(runner: Runner, kind: Kind, reporter: Reporter) -> None:
    """Capture a graph for each common shape of this kind of call, if the executor uses graphs."""
    graphs = runner.executor.graphs
    if graphs is None or not graphs.capturable:
        return
    runner.settings.warm_up()
    shapes = [shape for shape in common_shapes(runner.padding, kind) if not graphs.is_warm(shape)]
    if not shapes:
        return
    title = f"Capturing {len(shapes)} CUDA graphs"
    with graphs.preparing(), reporter.task(title, len(shapes)) as advance:
        for shape in shapes:
            if graphs.capturable:  # a capture that fails turns this off
                for _ in range(graphs.runs_to_settle):
                    runner.run_idle(shape)
            advance(1)


def common_shapes(padding: Padding, kind: Kind) -> list[Shape]:
    """Return three shapes for each size of batch and of tree.

    Two have a short context, one for greedy decoding and one for top-p. The third has the longest
    context and every stage, so that any other call can be padded to it.
    """
    short_context = round_up(_COMMON_CONTEXT, padding.contexts)
    longest_context = padding.contexts[-1]
    shapes = []
    for batch in powers_of_two(padding.batches[-1]):
        greedy, top_p, every_stage = _common_stages(padding, kind, batch)
        variants = [(short_context, greedy), (short_context, top_p), (longest_context, every_stage)]
        for context, stages in variants:
            for nodes in _common_tree_sizes(padding, kind, batch):
                shapes.append(_shape(kind, batch, nodes, context, stages))
        if kind == "decode" and padding.empty_stages:
            # This is the step while the policy has paused drafting.
            shapes.append(_shape(kind, batch, nodes=1, context=short_context, stages=Stages()))
    return list(dict.fromkeys(shapes))  # without duplicates


def _common_stages(padding: Padding, kind: Kind, batch: int) -> tuple[Stages, Stages, Stages]:
    """Return the stages of a greedy call, of one with top-p, and of one with every setting."""
    every_stage = padding.every_stage(batch)
    if not padding.empty_stages:
        return every_stage, every_stage, every_stage
    if kind == "decode":
        greedy = Stages(draft_rows=every_stage.draft_rows, chain_rows=every_stage.chain_rows)
    else:
        greedy = Stages(logprob_rows=batch)
        every_stage = every_stage._replace(draft_rows=0, chain_rows=0)
    top_p = greedy._replace(sample_rows=batch, top_p_rows=batch)
    return greedy, top_p, every_stage


def _common_tree_sizes(padding: Padding, kind: Kind, batch: int) -> list[int]:
    if kind == "decode":
        most_nodes = max(_MOST_NODES, batch)
        return [nodes for nodes in padding.tree_sizes if nodes * batch <= most_nodes]
    # A draft call reads the last draft token, and perhaps the one token that the model has added.
    return padding.tree_sizes[:2]


def _shape(kind: Kind, batch: int, nodes: int, context: int, stages: Stages) -> Shape:
    return Shape(kind, first_row=0, batch=batch, nodes=nodes, context=context, stages=stages)
