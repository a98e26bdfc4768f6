"""The output files of a run: the saved model, the predictions and the report."""
