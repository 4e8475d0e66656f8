"""An engine that is split over several processes. The first rank leads, and the others follow."""
