"""What to do to a history, as functions without I/O."""
