"""A request read into an index, the edits to it, and the way back to a body."""
