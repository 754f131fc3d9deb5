"""Run a model, untapped or with every operator call recorded on a tape."""
