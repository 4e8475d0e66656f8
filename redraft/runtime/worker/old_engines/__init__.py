"""All that the runtime does only so that engine folders from earlier releases keep running.

`format/upgrades.py` reads an old manifest as today's. Most old graphs need no more than that: the
runtime binds what the manifest declares, and a missing input is only a missing feature. These
are the exceptions:

- A torch engine has no stored graph, so it runs today's step: `with_todays_step`.
- A graph of format 1 or 2 takes a padded row for each request: `padded_calls.py`.
- A graph of format 1 cannot run with every stage on: `needs_empty_stages`.
- A graph of format 1 lays out its paged cache in another way: `format_1_cache.py`.
"""

from collections.abc import Callable
from dataclasses import replace

from redraft.format.manifest import FORMAT_VERSION, Manifest
from redraft.format.tensors import Signature


def with_todays_step(manifest: Manifest, declare: Callable[[Manifest], Signature]) -> Manifest:
    """Return a torch engine's manifest as this release would have written it.

    Such an engine stores only weights, and the step that runs is this release's code. So its
    stored inputs and outputs are replaced by those that `declare` gives for each graph, and its
    format is today's.
    """
    signature = declare(manifest)
    draft_graph = manifest.draft_graph
    if draft_graph is not None:
        assert manifest.draft_model is not None
        draft_graph = replace(draft_graph, signature=declare(manifest.draft_model))
    return replace(
        manifest, signature=signature, draft_graph=draft_graph, format_version=FORMAT_VERSION
    )


def needs_empty_stages(manifest: Manifest) -> bool:
    """Whether a stage that is off must run over no rows, rather than over padding.

    A graph of format 1 would otherwise merge the padded chains into a prompt's tokens.
    """
    return manifest.format_version == 1


def has_format_1_pools(manifest: Manifest) -> bool:
    """Whether the graph's paged cache must be a `Format1PagedCache`."""
    return manifest.format_version == 1
