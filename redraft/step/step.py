"""One call of the engine: run the tree, pick, verify, and draft the next tree."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from redraft.models.decoder import Decoded, Decoder, DecoderInputs, contexts_of
from redraft.models.drafters.graph_drafter import Observed, Past
from redraft.models.indexing import count, has_rows, rows_of, take, with_rows
from redraft.models.quantization import quantize_drafter, quantize_head, quantize_layers
from redraft.plugins.attention import read_context
from redraft.plugins.stages import stage
from redraft.step.config import DRAFTER_CACHE, LAYER_CACHE, LAYER_STATE, StepConfig
from redraft.step.io import StepInputs, StepOutputs
from redraft.step.sampling import draft_noise, pick_tokens, report_logprobs
from redraft.step.tree import (
    NO_TOKEN,
    Candidates,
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

# The step's inputs that the decoder takes as they are.
PASSED_ON = DecoderInputs._fields[len(Tree._fields) :]


class _Root(NamedTuple):
    """Of the next tree. Each is [B, 1]."""

    parent: Tensor  # the deepest accepted node, whose pick it is
    token: Tensor
    position: Tensor


class Step(nn.Module):
    """Made without weights, on the meta device: `fill` gives it some, and the export needs none."""

    def __init__(self, config: StepConfig) -> None:
        super().__init__()
        self.beams, self.draft_len = config.beams, config.draft_len
        self.max_nodes, self.chains = config.max_nodes, config.chains
        self.block_size, taps = config.block_size, config.drafter.taps if config.drafter else ()
        with torch.device("meta"):
            self.decoder = Decoder(config.decoder, config.capacity, config.block_size, taps)
            self.drafter = config.drafter.build() if config.drafter else None
            quantize_layers(self.decoder, config.decoder, config.form)
            if has_int8_head := config.quantize and config.quantize_head:
                quantize_head(self.decoder)
            if self.drafter and (has_int8_head or config.int8_drafter):
                quantize_drafter(self.drafter)
        self.to(getattr(torch, config.dtype)).requires_grad_(False).eval()

    def forward(
        self, inputs: StepInputs, caches: Sequence[Tensor], drafter_caches: Sequence[Tensor]
    ) -> tuple[StepOutputs, list[Tensor]]:
        """The outputs, and the caches: the layers', then the drafter's."""
        with stage("tree"):
            tree = self._tree(inputs)
        nodes = DecoderInputs(*tree, *(getattr(inputs, name) for name in PASSED_ON))
        decoded = self.decoder(nodes, caches)
        with stage("head"):
            hidden, logits = self._score(decoded.hidden, tree, inputs.logit_rows)
        with stage("sampling"):
            positions = inputs.cache_lengths[:, None] + tree.depths.gather(1, inputs.logit_rows) + 1
            tree = subtree(tree, inputs.logit_rows)
            picks = pick_tokens(logits, tree, positions, inputs)
        with stage("verification"):
            verdict = self.verify(tree, picks)
            accepted = _accepted(verdict, picks, logits, inputs)
        with stage("drafting"):
            seen = self._observed(nodes, decoded, picks, inputs, has_caches=bool(drafter_caches))
            parts = (inputs.logit_rows, picks, positions)
            root = _Root(*(part.gather(1, verdict.last) for part in parts))
            candidates, drafter_caches = self._draft(seen, drafter_caches, root, inputs)
        with stage("tree"):
            drafted = self.next_tree(candidates)
        states = {"hidden_states": hidden, "layer_states": decoded.layer_states}
        outputs = StepOutputs(**accepted, **drafted, **states, logits=logits)
        return outputs, [*decoded.caches, *drafter_caches]

    def _score(self, hidden: Tensor, tree: Tree, logit_rows: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states and the logits of `logit_rows`, [B, K, H] and [B, K, V]."""
        hidden = take(hidden.view(*tree.tokens.shape, hidden.shape[1]), logit_rows)
        return hidden, self.decoder.logits(hidden)

    def _tree(self, inputs: StepInputs) -> Tree:
        """This step's N nodes: the best of the last draft and of the host's chains."""
        nodes, rows = inputs.node_range, inputs.chain_rows
        tree = first_nodes(
            Tree(inputs.flat_tokens, inputs.position_offsets, inputs.tree_mask), nodes
        )
        if self.chains and has_rows(rows):
            chains = (inputs.node_scores, inputs.chain_tokens, inputs.chain_scores)
            tree = self.merge_chains(tree, nodes, rows, *chains)
        return pad_from(tree, nodes, inputs.tree_sizes)

    def merge_chains(
        self,
        tree: Tree,
        nodes: Tensor,
        rows: Tensor,
        node_scores: Tensor,
        chain_tokens: Tensor,
        chain_scores: Tensor,
    ) -> Tree:
        chained = Tree(*(rows_of(part, rows) for part in tree))
        both = with_chains(chained, node_scores, chain_tokens, chain_scores)
        merged = to_tree(best_nodes(both, nodes))
        # A row with no live chain stays as it is. It may be a prompt, which is deeper than D.
        live = chain_scores[:, :1, :1] > -torch.inf
        merged = Tree(
            torch.where(live[:, 0], merged.tokens, chained.tokens),
            torch.where(live[:, 0], merged.depths, chained.depths),
            (live & merged.mask) | (~live & chained.mask),
        )
        return Tree(*(with_rows(old, rows, new) for old, new in zip(tree, merged, strict=True)))

    def verify(self, tree: Tree, picks: Tensor) -> Verdict:
        return verify(tree, picks, self.draft_len)

    def _observed(
        self,
        nodes: DecoderInputs,
        decoded: Decoded,
        picks: Tensor,
        inputs: StepInputs,
        *,
        has_caches: bool,
    ) -> Observed:
        context = contexts_of(nodes, self.block_size, [None])[None] if has_caches else None
        following, given = None, inputs.next_tokens
        if given is not None:
            # In a prompt the next node follows, and after the last one the given token or the pick.
            after = (inputs.node_range + 1).clamp(max=nodes.tokens.shape[1] - 1).long()
            later = nodes.tokens.index_select(1, after)
            is_last = inputs.node_range + 1 == inputs.tree_sizes[:, None]
            known = torch.where(is_last, given[:, None], later)
            picked = later.scatter(1, inputs.logit_rows, picks)
            following = torch.where(given[:, None] < 0, picked, known)
        embed = self.decoder.embedding
        return Observed(nodes, decoded.hidden, decoded.taps, context, embed, following)

    def _draft(
        self, seen: Observed, caches: Sequence[Tensor], root: _Root, inputs: StepInputs
    ) -> tuple[Candidates, list[Tensor]]:
        """Candidates for every row: drafted in `draft_rows`, and the root alone in the others."""
        tokens, rows, past = root.token[:, 0], inputs.draft_rows, None
        if self.drafter is not None:
            states, caches = self.drafter.observe(seen, caches)
        if self.drafter is None or not has_rows(rows):
            return root_alone(tokens, 1 + self.beams * self.draft_len, self.draft_len), [*caches]
        state = take(states.view(*seen.nodes.tokens.shape, states.shape[1]), root.parent)
        if (context := seen.context) is not None:
            held = [read_context(cache, rows, inputs.context_slots, context) for cache in caches]
            visible = rows_of(take(context.mask[:, 0], root.parent)[:, 0], rows)
            past = Past(held, visible, rows_of(root.position, rows), self.decoder.logits)
        positions = root.position + torch.arange(1, self.draft_len + 1, device=tokens.device)
        noise = draft_noise(positions, self.drafter.vocabulary, inputs)
        state, roots, noise = (rows_of(part, rows) for part in (state, tokens, noise))
        drafted = self.drafter.propose(state, roots, seen.embed, noise, self.beams, past)
        alone = root_alone(tokens, drafted.paths.shape[1], self.draft_len)
        merged = (with_rows(a, rows, d) for a, d in zip(alone, drafted, strict=True))
        return Candidates(*merged), [*caches]

    def next_tree(self, candidates: Candidates) -> dict[str, Tensor]:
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


def _accepted(
    verdict: Verdict, picks: Tensor, logits: Tensor, inputs: StepInputs
) -> dict[str, Tensor]:
    length, path, on_path, _ = verdict
    tokens = picks.gather(1, path)
    logprobs = report_logprobs(logits, path, tokens, inputs.logprob_rows)
    return {
        "num_accepted_tokens": length,
        "accepted_tokens": torch.where(on_path, tokens, NO_TOKEN),
        "accepted_path": torch.where(on_path, inputs.logit_rows.gather(1, path), -1),
        "logits_finite": count(logits.sum(-1).gather(1, path).abs() < torch.inf) == path.shape[1],
        "token_logprobs": logprobs.chosen,
        "top_logprobs": logprobs.top,
        "top_tokens": logprobs.top_tokens,
    }


def run_by_name(step: Step, tensors: Mapping[str, Tensor]) -> tuple[StepOutputs, list[Tensor]]:
    caches = caches_of(tensors, LAYER_CACHE, LAYER_STATE), caches_of(tensors, DRAFTER_CACHE)
    return step(inputs_of(StepInputs, tensors), *caches)


def inputs_of(record: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The inputs of a stage that a step lacks are absent, and never read."""
    return record(*map(tensors.get, record._fields))


def caches_of(tensors: Mapping[str, Tensor], *prefixes: str) -> list[Tensor]:
    """In the order of the indices that end their names."""
    found = {int(n.rpartition("_")[2]): x for n, x in tensors.items() if n.startswith(prefixes)}
    return [found[index] for index in range(len(found))]
