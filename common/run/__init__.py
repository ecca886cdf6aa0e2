"""From settings to a stored result: the plan, its rounds, and sweeps of many."""
