"""What identifies a result, and how it and its checkpoints are kept on disk."""
