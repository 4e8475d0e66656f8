"""Making ONNX Runtime jump over the stages that a step does not need.

A stage gathers some rows, works on them, and scatters them back. Over no rows its hundreds of nodes
do nothing, but each still takes a microsecond or two. So the stage is put in an If.
"""

from typing import Any

from redraft.plugins.cpu.graph_edits import GraphIndex, add_branch, remove_nodes

_BOOL = 9  # among ONNX's types of tensors
_INT_ATTRIBUTE = 2
SWITCH_PREFIX = "if/"  # of an If's name, so that a profile does not count its nodes twice
# The inputs that list a stage's rows. One that lies within another comes before it.
_STAGES = (
    *("top_k_rows", "top_p_rows", "sample_rows", "control_rows", "mask_rows"),
    *("logprob_rows", "chain_rows", "noise_rows", "draft_rows"),
)


def skip_empty_stages(graph: Any) -> None:
    """Rewrite a GraphProto. It computes the same."""
    inputs = {value.name for value in graph.input}
    for rows in _STAGES:
        if rows in inputs:
            _make_conditional(graph, rows)


def _make_conditional(graph: Any, rows: str) -> None:
    index = GraphIndex(graph)
    scatters = {}
    for position, node in enumerate(index.nodes):
        indices = (
            index.producer(node.input[1], "Unsqueeze") if node.op_type == "ScatterND" else None
        )
        if indices and indices.input[0] == rows:
            scatters[position] = node
    # The stage is the scatters, and all that only their rows and their new values need.
    targets = {position: scatter.input[:1] for position, scatter in scatters.items()}
    outside = index.needed_for(index.outputs, targets) - scatters.keys()
    stage = sorted(set(range(len(index.nodes))) - outside)
    given = [
        name for position in stage for name in index.reads[position]
        if index.producers.get(name) in outside
    ]  # fmt: skip
    if not scatters or not index.needed_for(given).isdisjoint(scatters):
        return  # nothing is scattered to these rows, or other nodes must run in the middle of it

    count = graph.node.add(name=f"{SWITCH_PREFIX}{rows}.count", op_type="Size", input=[rows])
    count.output.append(count.name)
    is_on = graph.node.add(name=f"{SWITCH_PREFIX}{rows}.on", op_type="Cast", input=[count.name])
    is_on.output.append(is_on.name)
    is_on.attribute.add(name="to", type=_INT_ATTRIBUTE, i=_BOOL)
    switch = graph.node.add(name=f"{SWITCH_PREFIX}{rows}", op_type="If", input=[is_on.name])
    on = add_branch(switch, "then_branch")
    off = add_branch(switch, "else_branch")
    for scatter in scatters.values():
        result = scatter.output[0]
        switch.output.append(result)
        scatter.output[0] = on.output.add(name=f"{result}.on").name
        unchanged = off.output.add(name=f"{result}.off").name
        off.node.add(
            name=f"{scatter.name}.off",
            op_type="Identity",
            input=scatter.input[:1],
            output=[unchanged],
        )
    on.node.extend(index.nodes[position] for position in index.in_running_order(stage))
    remove_nodes(graph, stage)
