"""Tools for looking inside a sharded program."""
