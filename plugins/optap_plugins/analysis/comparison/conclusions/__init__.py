"""The steps that fill a `Verdict`. `main.conclude` takes them in order."""
