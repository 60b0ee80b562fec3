"""A saved conversation replayed under each policy."""
