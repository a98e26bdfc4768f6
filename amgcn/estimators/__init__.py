"""The scikit-learn estimators, which adapt the pipeline that the command line also runs."""
