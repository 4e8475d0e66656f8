"""Thoughts and tool calls in an answer: their formats, grammars and parsers."""
