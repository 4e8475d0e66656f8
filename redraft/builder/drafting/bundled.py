"""Choosing a bundled drafter: for the model that it was trained on, or for a fine-tune of that."""

from redraft.builder.drafting.trial import DrafterTrial
from redraft.checkpoints.checkpoint import Checkpoint
from redraft.checkpoints.drafters.redrafter_files import bundled_for
from redraft.checkpoints.hub import Source
from redraft.errors import OptionError
from redraft.progress import Reporter

# Below this share of right first tokens a drafter gains no more than n-grams, which give about 1.1
# tokens a step: a draft itself costs about a tenth of a step. SmolLM2-135M-Instruct's drafter gets
# 34% on that model, 37% on its base model, and none on SmolLM-135M-Instruct, which has its sizes.
_LEAST_AGREEMENT = 0.2


def choose_bundled(checkpoint: Checkpoint, reporter: Reporter, *, required: bool) -> Source | None:
    """The bundled drafter that was trained for this model, or else the best in a short trial.

    The result is None if no drafter does well enough, unless one is `required`.
    """
    candidates = bundled_for(checkpoint)  # those of the model's hidden size and vocabulary
    if not candidates:
        if required:
            raise OptionError(
                "No bundled drafter has the hidden size and vocabulary of "
                f"{checkpoint.source.name}. Use --drafter ngram, or train one with `redraft train`."
            )
        return None
    for drafter in candidates:
        if drafter.provenance.base_fingerprint == checkpoint.fingerprint:
            reporter.say("Drafter: the bundled ReDrafter")
            return drafter.source

    with reporter.task("Trying the bundled drafter"):
        trial = DrafterTrial(checkpoint)
        agreements = [
            trial.agreement(drafter.config, drafter.weights(checkpoint)) for drafter in candidates
        ]
    best_agreement = max(agreements)
    if best_agreement < _LEAST_AGREEMENT and not required:
        return None
    best = candidates[agreements.index(best_agreement)]
    reporter.say(
        f"Drafter: the bundled ReDrafter of {best.provenance.base_model}, which predicts "
        f"{best_agreement:.0%} of this model's tokens in a short trial."
    )
    return best.source
