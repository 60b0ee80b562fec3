"""What the application can see of its calls: events, the prefix monitor, usage and spans."""
