"""From a request's body to the engine's requests, and from their tokens to its reply."""
