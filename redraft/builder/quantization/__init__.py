"""Choosing the form in which each matrix is stored."""
