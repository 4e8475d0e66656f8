"""Which request holds which part of the cache, and what later ones can reuse. Bookkeeping only."""
