"""`redraft profile`: its inputs, its profilers, and its estimate."""
