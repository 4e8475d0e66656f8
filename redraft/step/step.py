"""One call of the engine: run the prompts and the trees, pick, verify, and draft the next tree."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from redraft.models.decoder import Decoded, Decoder
from redraft.models.drafters.candidates import NO_TOKEN, Candidates
from redraft.models.drafters.graph_drafter import Observed, Past, VisibleCache
from redraft.models.forward_context import DecoderInputs, full_attention_context
from redraft.models.indexing import has_rows, rows_of, with_rows
from redraft.models.quantization import quantize_drafter, quantize_layers, quantize_lm_head
from redraft.plugins.ops.attention import read_context
from redraft.plugins.stages import stage
from redraft.step.config import DRAFTER_CACHE, LAYER_CACHE, LAYER_STATE, StepConfig
from redraft.step.io import StepInputs, StepOutputs
from redraft.step.model_caches import read_span, span_before_root
from redraft.step.packing import (
    at_nodes,
    at_tokens,
    node_logit_rows,
    pack,
    scored_nodes,
    token_of_node,
)
from redraft.step.sampling import draft_noise, pick_tokens, report_logprobs
from redraft.step.tree import (
    Tree,
    best_nodes,
    first_nodes,
    locate_cells,
    pad_from,
    root_alone,
    to_tree,
    with_chains,
)
from redraft.step.verification import Verdict, verify


class _Root(NamedTuple):
    """The root of each row's next tree. Each field is [B]."""

    parent: Tensor  # the one of the T tokens at which the model picked it
    token: Tensor
    position: Tensor


class Step(nn.Module):
    """The whole graph of an engine.

    It is made on the meta device, without weights. The torch back end loads them afterwards, and
    the export needs none. On a GPU, torch compiles `merge_chains`, `verify` and `next_tree`.
    """

    def __init__(self, config: StepConfig) -> None:
        super().__init__()
        self.beams = config.beams
        self.draft_len = config.draft_len
        self.max_nodes = config.max_nodes
        self.chains = config.chains
        self.likely_tokens = config.likely_tokens
        self.block_size = config.block_size
        self.drafter_attends = config.drafter is not None and config.drafter.has_attention
        self.cache_reads = config.drafter.model_caches if config.drafter else ()
        taps = config.drafter.taps if config.drafter else ()
        ranks = config.decoder.ranks
        has_int8_lm_head = config.quantize and config.quantize_head
        with torch.device("meta"):
            self.decoder = Decoder(config.decoder, config.capacity, config.block_size, taps)
            self.drafter = config.drafter.split(ranks).build() if config.drafter else None
            quantize_layers(self.decoder, config.decoder, config.scheme)
            if has_int8_lm_head:
                quantize_lm_head(self.decoder)
            if self.drafter and (has_int8_lm_head or config.int8_drafter):
                quantize_drafter(self.drafter)
        self.to(getattr(torch, config.dtype)).requires_grad_(False).eval()

    def forward(
        self, inputs: StepInputs, caches: Sequence[Tensor], drafter_caches: Sequence[Tensor]
    ) -> tuple[StepOutputs, list[Tensor]]:
        """Return the outputs, and the updated caches: the layers', and then the drafter's."""
        with stage("tree"):
            tree = self._current_tree(inputs)
            nodes = pack(tree, inputs)
        decoded = self.decoder(nodes, caches)
        with stage("head"):
            hidden = rows_of(decoded.hidden, inputs.logit_rows)
            logits = self.decoder.logits(hidden)
        with stage("sampling"):
            packed_picks = pick_tokens(logits, scored_nodes(tree, nodes, inputs), inputs)
        with stage("verification"):
            logit_rows = node_logit_rows(inputs)
            picks = at_nodes(packed_picks, logit_rows)
            verdict = self.verify(tree, picks)
            path_logit_rows = logit_rows.gather(1, verdict.path)
            accepted = _accepted_outputs(verdict, picks, logits, path_logit_rows, inputs)
            finite = _is_finite(decoded.hidden, nodes.packing.grid, logits, path_logit_rows)
        with stage("drafting"):
            observed = self._observed(nodes, decoded, picks, inputs)
            parent = token_of_node(verdict.last.squeeze(1), nodes.packing, inputs.tree_sizes)
            root = _Root(
                parent=parent,
                token=picks.gather(1, verdict.last).squeeze(1),
                position=rows_of(nodes.positions, parent) + 1,
            )
            model_caches = self._model_caches(observed, caches, decoded.caches, root, inputs)
            candidates, drafter_caches = self._draft(
                observed, drafter_caches, model_caches, root, inputs
            )
            likely = self._likely(logits)
        with stage("tree"):
            if candidates is None:
                next_tree = self._roots_alone(root.token)
            else:
                next_tree = self.next_tree(candidates)
        outputs = StepOutputs(
            **accepted,
            **next_tree,
            **likely,
            logits_finite=finite,
            logits=logits,
            hidden_states=hidden,
            layer_states=decoded.layer_states,
        )
        return outputs, [*decoded.caches, *drafter_caches]

    def _current_tree(self, inputs: StepInputs) -> Tree:
        """This step's N nodes: the best of the last draft and of the host's chains."""
        last_draft = Tree(inputs.flat_tokens, inputs.position_offsets, inputs.tree_mask)
        tree = first_nodes(last_draft, inputs.node_range)
        if self.chains and has_rows(inputs.chain_rows):
            tree = self.merge_chains(
                tree,
                node_range=inputs.node_range,
                rows=inputs.chain_rows,
                node_scores=inputs.node_scores,
                chain_tokens=inputs.chain_tokens,
                chain_scores=inputs.chain_scores,
            )
        return pad_from(tree, inputs.node_range, inputs.tree_sizes)

    def merge_chains(
        self,
        tree: Tree,
        node_range: Tensor,  # [N]
        rows: Tensor,  # [R], the batch rows for which the host has drafted
        node_scores: Tensor,  # [R, N]
        chain_tokens: Tensor,  # [R, chains, D]
        chain_scores: Tensor,  # [R, chains, D]
    ) -> Tree:
        """In `rows`, replace the tree with the N best among its nodes and the chains' prefixes."""
        before = Tree(*(rows_of(part, rows) for part in tree))
        candidates = with_chains(before, node_scores, chain_tokens, chain_scores)
        merged = to_tree(best_nodes(candidates, node_range))
        # A row with no live chain stays as it is. It may hold a tree that the host made.
        has_chain = chain_scores[:, :1, :1] > -torch.inf
        after = Tree(
            tokens=torch.where(has_chain[:, 0], merged.tokens, before.tokens),
            depths=torch.where(has_chain[:, 0], merged.depths, before.depths),
            mask=(has_chain & merged.mask) | (~has_chain & before.mask),
        )
        return Tree(*(with_rows(old, rows, new) for old, new in zip(tree, after, strict=True)))

    def verify(self, tree: Tree, picks: Tensor) -> Verdict:
        return verify(tree, picks, self.draft_len)

    def _observed(
        self, nodes: DecoderInputs, decoded: Decoded, picks: Tensor, inputs: StepInputs
    ) -> Observed:
        """What a drafter is shown of this step."""
        context = full_attention_context(nodes, self.block_size) if self.drafter_attends else None
        next_tokens = None
        if inputs.next_tokens is not None:
            is_known = inputs.next_tokens >= 0
            next_tokens = torch.where(is_known, inputs.next_tokens, at_tokens(picks, nodes.packing))
        return Observed(
            nodes=nodes,
            hidden=decoded.hidden,
            taps=decoded.taps,
            context=context,
            embed=self.decoder.embedding,
            next_tokens=next_tokens,
        )

    def _model_caches(
        self,
        observed: Observed,
        given: Sequence[Tensor],  # the caches that the model's layers were given
        returned: Sequence[Tensor],
        root: _Root,
        inputs: StepInputs,
    ) -> list[VisibleCache]:
        """What `draft_rows` see of the model's caches, if the drafter reads any."""
        if not self.cache_reads or observed.context is None or not has_rows(inputs.draft_rows):
            return []
        parents = rows_of(root.parent, inputs.draft_rows)
        caches = []
        for layer, window in self.cache_reads:
            span = span_before_root(
                observed.nodes, observed.context, parents, window, self.max_nodes
            )
            caches.append(read_span(span, given[layer], returned[layer], observed.hidden.dtype))
        return caches

    def _draft(
        self,
        observed: Observed,
        caches: Sequence[Tensor],
        model_caches: Sequence[VisibleCache],
        root: _Root,
        inputs: StepInputs,
    ) -> tuple[Candidates | None, Sequence[Tensor]]:
        """Return candidates for every row, and the drafter's updated caches.

        Only `draft_rows` are drafted for. The other rows get the root alone. If no row is drafted
        for, there are no candidates.
        """
        roots = root.token
        rows = inputs.draft_rows
        if self.drafter is not None:
            states, caches = self.drafter.observe(observed, caches)
        if self.drafter is None or not has_rows(rows):
            return None, caches

        past = self._past(observed, caches, model_caches, root, inputs)
        depths = torch.arange(1, self.draft_len + 1, device=roots.device)
        noise = draft_noise(root.position[:, None] + depths, self.drafter.vocabulary, inputs)
        drafted = self.drafter.propose(
            state=rows_of(states, rows_of(root.parent, rows))[:, None],
            root=rows_of(roots, rows),
            embed=observed.embed,
            noise=rows_of(noise, rows),
            beams=self.beams,
            past=past,
        )
        undrafted = root_alone(roots, drafted.paths.shape[1], self.draft_len)
        candidates = Candidates(
            paths=with_rows(undrafted.paths, rows, drafted.paths),
            scores=with_rows(undrafted.scores, rows, drafted.scores),
        )
        return candidates, caches

    def _past(
        self,
        observed: Observed,
        caches: Sequence[Tensor],
        model_caches: Sequence[VisibleCache],
        root: _Root,
        inputs: StepInputs,
    ) -> Past | None:
        """What the drafter can attend to in `draft_rows`, or None if it has no attention."""
        context = observed.context
        if context is None:
            return None
        rows = inputs.draft_rows
        keys_values = [read_context(cache, rows, inputs.context_slots, context) for cache in caches]
        # The root sees what its parent saw: the cached tokens and the accepted path.
        visible = rows_of(context.mask, rows_of(root.parent, rows)).squeeze(1)
        return Past(
            keys_values=keys_values,
            visible=visible,
            root_position=rows_of(root.position, rows)[:, None],
            lm_head=self.decoder.logits,
            model_caches=model_caches,
        )

    def _likely(self, logits: Tensor) -> dict[str, Any]:
        """The outputs that the host's token recycling learns from, by name."""
        values, tokens = logits.topk(self.likely_tokens) if self.likely_tokens else (None, None)
        return {"likely_tokens": tokens, "likely_logits": values}

    def next_tree(self, candidates: Candidates) -> dict[str, Tensor]:
        """The outputs that describe the tree of the M best candidates, by name."""
        beams = candidates.paths[:, -self.beams :]
        nodes = best_nodes(candidates, torch.arange(self.max_nodes, device=beams.device))
        tree = to_tree(nodes)
        return _tree_outputs(beams, locate_cells(beams, nodes), tree, nodes.scores)

    def _roots_alone(self, roots: Tensor) -> dict[str, Tensor]:
        """What `next_tree` gives when nothing is drafted, without its comparing of paths."""
        beams = root_alone(roots, self.beams, self.draft_len).paths
        nodes = root_alone(roots, self.max_nodes, draft_len=0)
        tokens = nodes.paths[:, :, 0]
        node = torch.arange(self.max_nodes, device=roots.device)
        mask = (node[:, None] == node).expand(roots.shape[0], -1, -1)
        cells = beams.clamp(max=0)  # the root is node 0, and a cell with no token has none
        return _tree_outputs(
            beams, cells, Tree(tokens, torch.zeros_like(tokens), mask), nodes.scores
        )


def _tree_outputs(beams: Tensor, cells: Tensor, tree: Tree, scores: Tensor) -> dict[str, Tensor]:
    return {
        "next_draft_tokens": beams,
        "next_draft_indices": cells,
        "next_flat_tokens": tree.tokens,
        "next_spec_decoding_position_offsets": tree.depths,
        "spec_decoding_mask": tree.mask,
        "next_node_scores": scores,
    }


def _accepted_outputs(
    verdict: Verdict, picks: Tensor, logits: Tensor, path_logit_rows: Tensor, inputs: StepInputs
) -> dict[str, Tensor]:
    """The outputs that describe the accepted path, by name."""
    tokens = picks.gather(1, verdict.path)
    logprobs = report_logprobs(logits, path_logit_rows.clamp(min=0), tokens, inputs.logprob_rows)
    return {
        "num_accepted_tokens": verdict.length,
        "accepted_tokens": torch.where(verdict.on_path, tokens, NO_TOKEN),
        "accepted_path": torch.where(verdict.on_path, verdict.path, -1),
        "token_logprobs": logprobs.chosen,
        "top_logprobs": logprobs.top,
        "top_tokens": logprobs.top_tokens,
    }


def _is_finite(hidden: Tensor, grid: Tensor, logits: Tensor, path_logit_rows: Tensor) -> Tensor:
    """For each row, whether none of its tokens overflowed, nor the logits on its accepted path."""
    # A NaN in any layer reaches all of a token's hidden state, so one value of it tells.
    states = rows_of(hidden[:, :1], grid.flatten()).view(grid.shape).float()
    sums = at_nodes(logits.sum(-1), path_logit_rows)  # one NaN or infinity spoils its node's sum
    return torch.cat([states, sums], dim=1).abs().sum(-1) < torch.inf


def run_by_name(step: Step, tensors: Mapping[str, Tensor]) -> tuple[StepOutputs, list[Tensor]]:
    """Call the step with its inputs and its caches, all given by their declared names."""
    layer_caches = caches_of(tensors, LAYER_CACHE, LAYER_STATE)
    drafter_caches = caches_of(tensors, DRAFTER_CACHE)
    return step(inputs_of(StepInputs, tensors), layer_caches, drafter_caches)


def inputs_of(record: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Fill the named tuple `record` from `tensors`. An input that this step lacks is None."""
    return record(*map(tensors.get, record._fields))


def caches_of(tensors: Mapping[str, Tensor], *prefixes: str) -> list[Tensor]:
    """The tensors whose names are one of `prefixes` and an index, in the order of that index."""
    by_index = {
        int(name.rpartition("_")[2]): cache
        for name, cache in tensors.items()
        if name.startswith(prefixes)
    }
    return [by_index[index] for index in range(len(by_index))]
