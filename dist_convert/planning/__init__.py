"""What a conversion will do, from headers alone: its tensors, their bytes, and the shards of work."""
