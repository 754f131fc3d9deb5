"""Descriptors, and the runtime that runs a module on another backend."""
