"""The decoder and its layers, as torch modules."""

# Imported so that the MLPs' specs can be read back from a manifest.
from redraft.models import mlps as mlps
