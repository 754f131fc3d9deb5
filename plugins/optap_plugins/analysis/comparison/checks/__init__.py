"""Pair the calls of two tapes, and check each against a replay of the reference."""
