"""Runs a plan: the driver, its workers, the merger and the journal."""
