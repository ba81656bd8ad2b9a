"""Run from the repository's root, after `scripts/setup dev`: `.venv/bin/python -m benchmarks.matrix --help`."""
