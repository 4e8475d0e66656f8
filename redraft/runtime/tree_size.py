"""How many nodes each request's tree gets in a step, and who drafts for the next."""

from collections.abc import Sequence
from typing import NamedTuple

from redraft.runtime.request import Request


class Plan(NamedTuple):
    tree_sizes: list[int]
    draft_rows: list[int]


class TreeSizer:
    def __init__(self, max_nodes: int, device_type: str) -> None:
        self._default = min(max_nodes, 4) if device_type == "cpu" else max_nodes

    def wants_draft(self, request: Request) -> bool:
        return (request.tree_size or self._default) > 1

    def plan(self, requests: Sequence[Request]) -> Plan:
        sizes = [min(r.tree_size or self._default, len(r.node_scores)) for r in requests]
        return Plan(sizes, [row for row, r in enumerate(requests) if self.wants_draft(r)])
