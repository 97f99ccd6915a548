"""Generated from ops/*.yaml by `make rules`."""

ROWS: list = []
DECOMPOSED: dict = {}
