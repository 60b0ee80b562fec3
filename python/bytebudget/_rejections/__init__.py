"""Reading providers' errors."""
