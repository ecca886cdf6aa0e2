"""Storing a study, and reading back all that a folder of results holds."""
