"""What Gemma 4's assistant adds to an engine."""

from dataclasses import replace
from functools import partial

from redraft.builder.drafting.speculative import BuildContext, SpeculativeConfig, TreeShape
from redraft.checkpoints.drafters.assistant_files import StoredAssistant
from redraft.errors import OptionError

# Each depth reads the whole assistant, which is 1 to 2% of its model. Neither tree is tuned.
_GPU_TREE = TreeShape(beams=8, draft_len=6, max_nodes=32)
_CPU_TREE = TreeShape(beams=4, draft_len=4, max_nodes=16)


def configure_assistant(build: BuildContext, chains: int, past_the_end: int) -> SpeculativeConfig:
    """`past_the_end` is how many positions a root can lie beyond max_seq_len."""
    assert build.source is not None
    if build.recipe.ranks > 1:
        raise OptionError(
            "An assistant reads all the heads of the model's cache, which --tp-size divides among "
            "the ranks. Drop --tp-size, or use --drafter ngram."
        )
    stored = StoredAssistant(build.source, build.checkpoint)
    for warning in stored.warnings:
        build.reporter.say(warning)
    config = stored.config(positions=build.max_seq_len + past_the_end)
    default_tree = _GPU_TREE if build.for_gpu else _CPU_TREE
    return SpeculativeConfig(
        tree=replace(build, default_tree=default_tree).tree(most_beams=config.scored_tokens),
        chains=chains,
        graph_drafter=config,
        load_weights=partial(stored.weights, config, build.max_seq_len),
    )
