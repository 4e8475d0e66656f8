"""Capturing CUDA graphs before the first request, so that it and the rest find one to replay."""

from redraft.progress import Reporter
from redraft.runtime.worker.runner import Runner
from redraft.runtime.worker.shapes import Kind, Padding, Shape, Stages, powers_of_two, round_up

_COMMON_CONTEXT = 1024
_MOST_NODES = 512  # in a batch. Larger steps are compute-bound, and seldom chosen


def warm_up(runner: Runner, kind: Kind, reporter: Reporter) -> None:
    if (graphs := runner.executor.graphs) is None or not graphs.capturable:
        return
    runner.settings.warm_up()
    shapes = [shape for shape in common_shapes(runner.padding, kind) if not graphs.is_warm(shape)]
    if not shapes:
        return
    title = f"Capturing {len(shapes)} CUDA graphs"
    with graphs.preparing(), reporter.task(title, len(shapes)) as advance:
        for shape in shapes:
            for _ in range(graphs.runs_to_settle if graphs.capturable else 0):
                runner.run_idle(shape)
            advance(1)


def common_shapes(padding: Padding, kind: Kind) -> list[Shape]:
    """For each batch and tree: a short context, greedy and with top-p, and one that covers all."""
    shapes: list[Shape] = []
    short, longest = round_up(_COMMON_CONTEXT, padding.contexts), padding.contexts[-1]
    for batch in powers_of_two(padding.batches[-1]):
        every = padding.every_stage(batch)
        if kind == "decode":
            greedy = Stages(draft_rows=every.draft_rows, chain_rows=every.chain_rows)
            sizes = [n for n in padding.tree_sizes if n * batch <= max(_MOST_NODES, batch)]
        else:  # a draft token follows the last, or the one token that the model has added
            greedy, sizes = Stages(logprob_rows=batch), padding.tree_sizes[:2]
            every = every._replace(draft_rows=0, chain_rows=0)
        top_p = greedy._replace(sample_rows=batch, top_p_rows=batch)
        if not padding.empty_stages:
            greedy = top_p = every = padding.every_stage(batch)
        for context, stages in ((short, greedy), (short, top_p), (longest, every)):
            shapes += [Shape(kind, 0, batch, nodes, context, stages) for nodes in sizes]
        if kind == "decode" and padding.empty_stages:  # while the policy has paused drafting
            shapes.append(Shape(kind, 0, batch, 1, short, Stages()))
    return [*dict.fromkeys(shapes)]
