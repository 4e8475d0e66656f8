"""The host's side of sampling: settings, noise, masks, log-probabilities and logits processors."""
