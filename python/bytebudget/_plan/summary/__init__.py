"""Whether to summarise, what to ask, and what to make of the answer."""
