"""Connections, request bodies, and what every route passes through."""
