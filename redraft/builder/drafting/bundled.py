"""Choosing a bundled drafter: for the model that it was trained on, or for a fine-tune of that."""

from redraft.builder.drafting.trial import Trial
from redraft.checkpoints.checkpoint import Checkpoint
from redraft.checkpoints.drafters.redrafter_files import bundled_for
from redraft.checkpoints.hub import Source
from redraft.errors import OptionError
from redraft.progress import Reporter

# Below this share of right first tokens a drafter gains no more than n-grams, which give about 1.1
# tokens a step: a draft itself costs about a tenth of a step. SmolLM2-135M-Instruct's drafter gets
# 34% on that model, 37% on its base model, and none on SmolLM-135M-Instruct, which has its sizes.
_LEAST_AGREEMENT = 0.2


def choose_bundled(checkpoint: Checkpoint, reporter: Reporter, *, insist: bool) -> Source | None:
    """With `insist`, take the best whose sizes fit, however badly it does."""
    fitting = bundled_for(checkpoint)
    if insist and not fitting:
        raise OptionError(
            f"No bundled drafter has the hidden size and vocabulary of {checkpoint.source.name}. "
            "Use --drafter ngram, or train one with `redraft train`."
        )
    for drafter in fitting:
        if drafter.provenance.base_fingerprint == checkpoint.fingerprint:
            reporter.say("Drafter: the bundled ReDrafter")
            return drafter.source
    if not fitting:
        return None
    with reporter.task("Trying the bundled drafter"):
        agreement = Trial(checkpoint).agreement
        trials = [(agreement(each.config, each.weights(checkpoint)), each) for each in fitting]
    share, best = max(trials, key=lambda trial: trial[0])
    if share < _LEAST_AGREEMENT and not insist:
        return None
    reporter.say(
        f"Drafter: the bundled ReDrafter of {best.provenance.base_model}, which predicts "
        f"{share:.0%} of this model's tokens in a short trial."
    )
    return best.source
