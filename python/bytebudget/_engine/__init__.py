"""The flow of one call, and the drivers that carry out what it asks for."""
