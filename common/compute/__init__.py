"""Hardware, memory, and the kernels that work on full-size vectors."""
