"""The command line: Hydra, launchers, and all that a person sees."""
