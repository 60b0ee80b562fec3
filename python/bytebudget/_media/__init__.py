"""Images and PDFs: reading, compressing, repairing and downloading."""
