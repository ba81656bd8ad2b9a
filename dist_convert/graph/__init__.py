"""Lazy expressions over byte ranges of the source: nodes, builders, rewrites and tile evaluation."""
