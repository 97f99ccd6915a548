"""A sharded tensor for PyTorch."""
