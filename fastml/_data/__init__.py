"""Turns what the user passed into rows that a pass can run over."""
