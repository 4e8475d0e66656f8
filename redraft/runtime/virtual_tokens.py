"""The start of a prompt that is not text: a tuned prefix, given embeddings, or both."""

import hashlib
import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from redraft.errors import CheckpointError, ContextError, PromptError
from redraft.format.manifest import Manifest
from redraft.format.paths import user_path

PLACEHOLDER = 0  # the id that stands for a virtual token in a list of ids. Only drafters read it


class VirtualTokens(NamedTuple):
    """Tokens that have no ids. Those of `layers` come first, and then those of `embeddings`."""

    # Keys and values, which go straight into the cache: [L, 2 * key-value heads, tokens, head size]
    layers: Tensor | None = None
    embeddings: Tensor | None = None  # which the model reads in a prefill: [tokens, H]

    @property
    def cached(self) -> int:
        """How many go straight into the cache."""
        return 0 if self.layers is None else self.layers.shape[2]

    @property
    def length(self) -> int:
        return self.cached + (0 if self.embeddings is None else len(self.embeddings))

    def embeddings_between(self, start: int, end: int) -> Tensor | None:
        """The embeddings that lie between two positions of the prompt. None if it is past them."""
        if self.embeddings is None or start >= self.length:
            return None
        return self.embeddings[start - self.cached : end - self.cached]

    def salted(self, salt: bytes) -> bytes:
        """A cache salt that covers these tokens too, since their placeholders are all alike.

        Its length differs from that of a text's salt and of a block's hash, so it is never either.
        """
        if not self.length:
            return salt
        digest = hashlib.sha384(repr((salt, self.cached, self.length)).encode())
        for tensor in (self.layers, self.embeddings):
            if tensor is not None:
                digest.update(tensor.numpy().data)
        return digest.digest()


NO_VIRTUAL_TOKENS = VirtualTokens()


def virtual_tokens(
    prefix: str | os.PathLike[str] | None, embeddings: Any, manifest: Manifest
) -> VirtualTokens:
    """Read the tuned prefix in the folder `prefix`, and put the given embeddings after it."""
    if prefix is None and embeddings is None:
        return NO_VIRTUAL_TOKENS
    from redraft.checkpoints.prefix import Prefix, read_prefix  # slow to import
    from redraft.models.spec import from_json

    tuned = Prefix()
    if prefix is not None:
        try:
            tuned = read_prefix(user_path(prefix), from_json(manifest.step["decoder"]))
        except CheckpointError as mistake:
            raise PromptError(f"The prompt's prefix cannot be used. {mistake}") from mistake
    parts = []
    if tuned.embeddings is not None:
        parts.append(tuned.embeddings)
    if embeddings is not None:
        parts.append(_checked_embeddings(embeddings, manifest))
    if parts and manifest.step["decoder"].get("layer_embeddings"):
        raise PromptError(
            "This model looks up each token's id in every layer, so it takes neither prompt_embeds "
            "nor a tuned prompt. Give text or token ids."
        )
    # `cat` copies them, so the caller may go on to change its tensor.
    virtual = VirtualTokens(tuned.layers, torch.cat(parts) if parts else None)

    dtype = getattr(torch, manifest.step["dtype"])
    for tensor in (virtual.layers, virtual.embeddings):
        if tensor is not None and not tensor.to(dtype).isfinite().all():
            raise PromptError(
                f"The prompt's prefix or prompt_embeds has a value that is not finite in "
                f"{manifest.recipe.dtype}. Correct it."
            )
    return virtual


def _checked_embeddings(embeddings: Any, manifest: Manifest) -> Tensor:
    """The embeddings as an fp32 tensor on the CPU: [tokens, H]."""
    width = manifest.step["decoder"]["hidden_size"]
    wanted = f"prompt_embeds must be a tensor or an array of floats, of shape [tokens, {width}]"
    try:
        tensor = torch.as_tensor(embeddings).detach()
    except (RuntimeError, TypeError, ValueError) as cause:
        raise PromptError(f"{wanted}: {cause}") from None
    if not tensor.is_floating_point() or tensor.shape[1:] != (width,) or len(tensor) == 0:
        raise PromptError(f"{wanted}, not {tensor.dtype} of {list(tensor.shape)}.")
    if len(tensor) >= manifest.max_seq_len:
        raise ContextError(
            f"prompt_embeds has {len(tensor):,} tokens, and leaves no room in this engine's "
            f"max_seq_len of {manifest.max_seq_len:,}. Shorten it."
        )
    return tensor.to("cpu", torch.float32)
