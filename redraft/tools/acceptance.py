"""How often an engine's drafter is right. A wrong one changes no text, so only this shows it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from uuid import uuid4

from redraft.runtime.core import EngineCore
from redraft.runtime.params import SamplingParams
from redraft.tools.driving import complete, complete_unaided

# These are rules of thumb. A drafter should beat chance by a margin. A text that repeats itself
# makes chance high, so it is also enough to be right in half of the steps.
_MARGIN_OVER_CHANCE = 1.5
_ENOUGH_ACCEPTANCE = 0.5
_FEWEST_STEPS_TO_JUDGE = 16


@dataclass(frozen=True)
class Acceptance:
    steps: int
    by_depth: list[float]  # the share of the steps that accepted at least 1, 2, ... draft tokens
    chance: float  # the share of the text that its commonest tokens, one for each beam, make up
    near_chance: bool


def measure_acceptance(
    core: EngineCore, prompts: Sequence[list[int]], params: SamplingParams
) -> Acceptance | None:
    """Answer the prompts with the largest tree. Return None if nothing was drafted.

    N-gram drafts would hide a wrong drafter, so they are off unless they are the only drafter.
    """
    manifest = core.manifest
    if not manifest.draft_len:
        return None
    is_ngram = manifest.drafter_kind == "ngram"
    # With a new salt, no token is recycled from an earlier answer to the same prompt.
    generate = partial(complete, salt=uuid4().bytes) if is_ngram else complete_unaided
    whole_tree = replace(params, tree_size=manifest.max_nodes)
    completions = [generate(core, prompt, whole_tree) for prompt in prompts]
    all_stats = [completion.stats for completion in completions]
    steps = sum(stats.steps for stats in all_stats)
    if not steps:
        return None

    by_depth = [
        sum(stats.acceptance_by_depth[depth] * stats.steps for stats in all_stats) / steps
        for depth in range(manifest.draft_len)
    ]
    counts = Counter(token for completion in completions for token in completion.token_ids)
    chance = sum(count for _, count in counts.most_common(manifest.recipe.beams)) / counts.total()
    is_low = by_depth[0] < min(_MARGIN_OVER_CHANCE * chance, _ENOUGH_ACCEPTANCE)
    near_chance = is_low and steps >= _FEWEST_STEPS_TO_JUDGE and not is_ngram
    return Acceptance(steps, by_depth, chance, near_chance)
