"""Keeps requests under their byte cap, and the prompt cache warm."""
