"""Who takes part, who hears whom in each round, and what a link carries."""
