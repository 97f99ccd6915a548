"""Whole models: plans, fully sharded training, batches, checkpoints and interop."""
