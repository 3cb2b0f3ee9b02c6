"""Soaking many settings over many seeds, and comparing them."""
