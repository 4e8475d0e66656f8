"""Thoughts and calls of tools in an answer: their formats, grammars and parsers."""
