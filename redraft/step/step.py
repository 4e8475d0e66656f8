"""One call of the engine: run the tree, pick, verify, and draft the next tree."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from redraft.models.decoder import Decoded, Decoder
from redraft.models.drafters.candidates import NO_TOKEN, Candidates
from redraft.models.drafters.graph_drafter import Observed, Past
from redraft.models.forward_context import DecoderInputs, full_attention_context
from redraft.models.indexing import count, has_rows, rows_of, take, with_rows
from redraft.models.quantization import quantize_drafter, quantize_layers, quantize_lm_head
from redraft.plugins.ops.attention import read_context
from redraft.plugins.stages import stage
from redraft.step.config import DRAFTER_CACHE, LAYER_CACHE, LAYER_STATE, StepConfig
from redraft.step.io import StepInputs, StepOutputs
from redraft.step.sampling import draft_noise, pick_tokens, report_logprobs
from redraft.step.tree import (
    Tree,
    best_nodes,
    first_nodes,
    locate_cells,
    pad_from,
    root_alone,
    subtree,
    to_tree,
    with_chains,
)
from redraft.step.verification import Verdict, verify


class _Root(NamedTuple):
    """The root of the next tree. Each field is [B, 1]."""

    parent: Tensor  # the deepest accepted node, at which the model picked it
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
        self.block_size = config.block_size
        taps = config.drafter.taps if config.drafter else ()
        has_int8_lm_head = config.quantize and config.quantize_head
        with torch.device("meta"):
            self.decoder = Decoder(config.decoder, config.capacity, config.block_size, taps)
            self.drafter = config.drafter.build() if config.drafter else None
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
        nodes = _decoder_inputs(tree, inputs)
        decoded = self.decoder(nodes, caches)
        with stage("head"):
            hidden, logits = self._score(decoded.hidden, tree, inputs.logit_rows)
        with stage("sampling"):
            # Only the K nodes that have logits count from here on. A pick stands after its node.
            positions = inputs.cache_lengths[:, None] + tree.depths.gather(1, inputs.logit_rows) + 1
            tree = subtree(tree, inputs.logit_rows)
            picks = pick_tokens(logits, tree, positions, inputs)
        with stage("verification"):
            verdict = self.verify(tree, picks)
            accepted = _accepted_outputs(verdict, picks, logits, inputs)
        with stage("drafting"):
            observed = self._observed(nodes, decoded, picks, inputs, bool(drafter_caches))
            root = _Root(
                parent=inputs.logit_rows.gather(1, verdict.last),
                token=picks.gather(1, verdict.last),
                position=positions.gather(1, verdict.last),
            )
            candidates, drafter_caches = self._draft(observed, drafter_caches, root, inputs)
        with stage("tree"):
            next_tree = self.next_tree(candidates)
        outputs = StepOutputs(
            **accepted,
            **next_tree,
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
        # A row with no live chain stays as it is. It may be a prompt, which is deeper than D.
        has_chain = chain_scores[:, :1, :1] > -torch.inf
        after = Tree(
            tokens=torch.where(has_chain[:, 0], merged.tokens, before.tokens),
            depths=torch.where(has_chain[:, 0], merged.depths, before.depths),
            mask=(has_chain & merged.mask) | (~has_chain & before.mask),
        )
        return Tree(*(with_rows(old, rows, new) for old, new in zip(tree, after, strict=True)))

    def _score(self, hidden: Tensor, tree: Tree, logit_rows: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states and the logits of `logit_rows`, [B, K, H] and [B, K, V]."""
        hidden = take(hidden.view(*tree.tokens.shape, hidden.shape[1]), logit_rows)
        return hidden, self.decoder.logits(hidden)

    def verify(self, tree: Tree, picks: Tensor) -> Verdict:
        return verify(tree, picks, self.draft_len)

    def _observed(
        self,
        nodes: DecoderInputs,
        decoded: Decoded,
        picks: Tensor,
        inputs: StepInputs,
        drafter_has_caches: bool,
    ) -> Observed:
        """What a drafter is shown of this step."""
        context = full_attention_context(nodes, self.block_size) if drafter_has_caches else None
        next_tokens = None
        if inputs.next_tokens is not None:
            next_tokens = _token_after_each_node(nodes.tokens, picks, inputs)
        return Observed(
            nodes=nodes,
            hidden=decoded.hidden,
            taps=decoded.taps,
            context=context,
            embed=self.decoder.embedding,
            next_tokens=next_tokens,
        )

    def _draft(
        self, observed: Observed, caches: Sequence[Tensor], root: _Root, inputs: StepInputs
    ) -> tuple[Candidates, Sequence[Tensor]]:
        """Return candidates for every row, and the drafter's updated caches.

        Only `draft_rows` are drafted for. The other rows get the root alone.
        """
        roots = root.token[:, 0]
        rows = inputs.draft_rows
        if self.drafter is not None:
            states, caches = self.drafter.observe(observed, caches)
        if self.drafter is None or not has_rows(rows):
            return root_alone(roots, 1 + self.beams * self.draft_len, self.draft_len), caches

        state = take(states.view(*observed.nodes.tokens.shape, states.shape[1]), root.parent)
        past = self._past(observed, caches, root, inputs)
        positions = root.position + torch.arange(1, self.draft_len + 1, device=roots.device)
        noise = draft_noise(positions, self.drafter.vocabulary, inputs)
        drafted = self.drafter.propose(
            state=rows_of(state, rows),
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
        self, observed: Observed, caches: Sequence[Tensor], root: _Root, inputs: StepInputs
    ) -> Past | None:
        """What the drafter's caches hold for `draft_rows`, or None if it has no caches."""
        context = observed.context
        if context is None:
            return None
        rows = inputs.draft_rows
        keys_values = [read_context(cache, rows, inputs.context_slots, context) for cache in caches]
        # The root sees what its parent saw: the cached tokens and the accepted path.
        visible = take(context.mask[:, 0], root.parent)[:, 0]
        return Past(
            keys_values=keys_values,
            visible=rows_of(visible, rows),
            root_position=rows_of(root.position, rows),
            lm_head=self.decoder.logits,
        )

    def next_tree(self, candidates: Candidates) -> dict[str, Tensor]:
        """The outputs that describe the tree of the M best candidates, by name."""
        beams = candidates.paths[:, -self.beams :]
        nodes = best_nodes(candidates, torch.arange(self.max_nodes, device=beams.device))
        tree = to_tree(nodes)
        return {
            "next_draft_tokens": beams,
            "next_draft_indices": locate_cells(beams, nodes),
            "next_flat_tokens": tree.tokens,
            "next_spec_decoding_position_offsets": tree.depths,
            "spec_decoding_mask": tree.mask,
            "next_node_scores": nodes.scores,
        }


def _decoder_inputs(tree: Tree, inputs: StepInputs) -> DecoderInputs:
    return DecoderInputs(
        tokens=tree.tokens,
        depths=tree.depths,
        mask=tree.mask,
        cache_lengths=inputs.cache_lengths,
        context_slots=inputs.context_slots,
        block_table=inputs.block_table,
        skippable_rows=inputs.skippable_rows,
        watched_rows=inputs.watched_rows,
        embedded_nodes=inputs.embedded_nodes,
        prompt_embeds=inputs.prompt_embeds,
    )


def _token_after_each_node(tokens: Tensor, picks: Tensor, inputs: StepInputs) -> Tensor:
    """The token that follows each of `tokens` [B, N] in its text.

    In a prompt that is the next node's, and in a tree it is the model's pick. A chunk's last node
    is followed by `next_tokens`, or by the pick if that is -1 because the prompt ends there.
    """
    next_node = (inputs.node_range + 1).clamp(max=tokens.shape[1] - 1).long()
    shifted = tokens.index_select(1, next_node)
    is_last = inputs.node_range + 1 == inputs.tree_sizes[:, None]
    from_prompt = torch.where(is_last, inputs.next_tokens[:, None], shifted)
    from_picks = shifted.scatter(1, inputs.logit_rows, picks)
    return torch.where(inputs.next_tokens[:, None] < 0, from_picks, from_prompt)


def _accepted_outputs(
    verdict: Verdict, picks: Tensor, logits: Tensor, inputs: StepInputs
) -> dict[str, Tensor]:
    """The outputs that describe the accepted path, by name."""
    path = verdict.path
    tokens = picks.gather(1, path)
    logprobs = report_logprobs(logits, path, tokens, inputs.logprob_rows)
    return {
        "num_accepted_tokens": verdict.length,
        "accepted_tokens": torch.where(verdict.on_path, tokens, NO_TOKEN),
        "accepted_path": torch.where(verdict.on_path, inputs.logit_rows.gather(1, path), -1),
        "logits_finite": _is_finite_along(path, logits),
        "token_logprobs": logprobs.chosen,
        "top_logprobs": logprobs.top,
        "top_tokens": logprobs.top_tokens,
    }


def _is_finite_along(path: Tensor, logits: Tensor) -> Tensor:
    """For each row, whether all the logits are finite at the nodes of `path` [B, D+1]."""
    sums = logits.sum(-1).gather(1, path)  # one NaN or infinity spoils its node's sum
    return count(sums.abs() < torch.inf) == path.shape[1]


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
