"""Pictures and documents: reading, compressing, repairing and downloading them."""
