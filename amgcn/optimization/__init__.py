"""The generic training loop and early stopping. They depend on no model and no task."""
