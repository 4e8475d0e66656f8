"""The drafters that run inside the step's graph."""

# Imported so that their configs can be read back from a manifest.
from redraft.models.drafters import assistant as assistant
from redraft.models.drafters import dflash as dflash
from redraft.models.drafters import eagle3 as eagle3
from redraft.models.drafters import mtp as mtp
from redraft.models.drafters import redrafter as redrafter
