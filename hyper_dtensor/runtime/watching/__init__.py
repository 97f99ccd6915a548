"""Observers of collectives, `strict()` among them, and the words for what they see."""
