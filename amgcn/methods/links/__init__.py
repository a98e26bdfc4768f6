"""The models of `--task link-prediction`."""
