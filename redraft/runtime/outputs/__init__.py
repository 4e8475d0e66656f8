"""From tokens to text and results."""
