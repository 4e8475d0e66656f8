"""Capturing CUDA graphs before the first request, so that every step finds one to replay."""

from redraft.progress import Reporter
from redraft.runtime.worker.runner import Runner
from redraft.runtime.worker.shapes import Kind, Padding, Shape, Stages, powers_of_two, round_up

_COMMON_CONTEXT = 1024
_PROMPT_TOKENS = (64, 128, 256, 320, 512)  # 320 holds a chunk and the running requests' trees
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
    """Return three shapes for each size of batch and of tree, and a few that have prompts.

    Two of the three have a short context, one for greedy decoding and one for top-p. The third has
    the longest context and every stage, so that any other call can be padded to it.
    """
    short_context = round_up(_COMMON_CONTEXT, padding.contexts) - padding.max_nodes
    longest_context = padding.contexts[-1]
    greedy, top_p, every_stage = _common_stages(padding, kind)
    variants = [(short_context, greedy), (short_context, top_p), (longest_context, every_stage)]
    shapes = []
    for batch in powers_of_two(padding.max_batch_size):
        for context, stages in variants:
            for width in _common_widths(padding, kind, batch):
                nodes = width if kind == "step" else 0
                tokens = batch * width
                shapes.append(Shape(kind, 0, batch, tokens, width, nodes, tokens, context, stages))
        if kind == "step":  # as while the policy has paused drafting
            shapes.append(Shape(kind, 0, batch, batch, 1, 1, batch, short_context, Stages()))
    if kind == "step":
        shapes += _prompt_shapes(padding, longest_context, every_stage)
    padded = dict.fromkeys(map(padding.pad, shapes))  # without duplicates
    return [shape for shape in padded if shape.repeats]


def _common_stages(padding: Padding, kind: Kind) -> tuple[Stages, Stages, Stages]:
    """Return the stages of a greedy call, of one with top-p, and of one with every setting."""
    every_stage = padding.every_stage(batch=1, scored=1)
    if kind == "step":
        greedy = Stages(draft_rows=every_stage.draft_rows, chain_rows=every_stage.chain_rows)
    else:
        greedy = Stages(logprob_rows=1)
        every_stage = every_stage._replace(draft_rows=0, noise_rows=0, chain_rows=0)
    top_p = greedy._replace(sample_rows=1, top_p_rows=1, noise_rows=every_stage.noise_rows)
    return greedy, top_p, every_stage


def _common_widths(padding: Padding, kind: Kind, batch: int) -> list[int]:
    widths = powers_of_two(padding.max_nodes)
    if kind == "step":
        return [width for width in widths if width * batch <= max(_MOST_NODES, batch)]
    # A draft call reads the last draft token, and perhaps the one token that the model has added.
    return widths[:2]


def _prompt_shapes(padding: Padding, context: int, stages: Stages) -> list[Shape]:
    """Return calls with prompts, alone and in a full batch. Rows that pad them have no tokens."""
    shapes = []
    for batch, widest in (
        (1, padding.prompt_chunk),
        (padding.max_batch_size, padding.shared_chunk),
    ):
        if widest > padding.max_nodes:
            for tokens in _PROMPT_TOKENS:
                width = min(tokens, widest)
                shapes.append(Shape("step", 0, batch, tokens, width, 0, 1, context, stages))
    return shapes
