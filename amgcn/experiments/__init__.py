"""One path from a dataset to predictions, for the command line and the estimators."""
