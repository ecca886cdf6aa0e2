"""The user's own code: loading it, and calling it."""
