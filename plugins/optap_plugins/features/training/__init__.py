"""The ``training`` feature, and the view of each optimizer step that ``doctor`` shares with it."""
