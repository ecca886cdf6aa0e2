"""Makes the runs and works out the numbers. Nothing here draws or builds a table."""
