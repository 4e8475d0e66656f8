"""Choosing the scheme in which each matrix is stored."""
