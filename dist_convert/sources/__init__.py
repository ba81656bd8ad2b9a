"""Makes a checkpoint of lazy tensors from the headers of a model's files."""
