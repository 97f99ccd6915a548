"""Take shards from one layout to another."""
