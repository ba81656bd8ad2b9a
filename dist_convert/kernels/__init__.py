"""Compiled loops over arrays. Importing this package does not import numba; the first call does."""
