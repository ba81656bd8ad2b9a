"""Pure functions from a checkpoint to the files of a format."""
