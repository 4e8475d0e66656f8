"""The ops that each back end runs in its own way, each with a plain torch reference."""
