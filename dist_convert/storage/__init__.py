"""Folders on any store, ranged reads from them, and writers of parts."""
