"""Pure functions from a checkpoint to a checkpoint, computed in float32 and rounded once."""
