"""`ShardedTensor` and all that runs plans: dispatch, transfers, aliasing, random numbers."""
