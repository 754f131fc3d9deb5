"""Activation checkpointing: what backward runs again gets the same addresses and the same hooks."""
