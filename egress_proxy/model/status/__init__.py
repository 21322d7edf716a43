"""Whether an alias works and DNS leads to it, as its owner is told."""
