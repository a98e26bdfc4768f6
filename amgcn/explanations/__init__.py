"""Explanations of a trained model, by replacing or deleting parts of its input."""
