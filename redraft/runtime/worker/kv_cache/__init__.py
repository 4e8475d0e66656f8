"""The key-value caches, and the states of recurrent layers."""
