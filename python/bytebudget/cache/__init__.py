"""The prompt cache: marking it, watching it, and counting what it saves."""
