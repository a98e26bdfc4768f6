"""The warnings about a model that does not beat a trivial baseline: `verdict` in run.json."""

CHANCE_LEVEL = "The model is no better than chance on these test nodes."
CHANCE_RANKING = "The model ranks the nodes no better than chance."
MAJORITY_ACCURACY = (
    "The model's accuracy is no better than always predicting the majority class; "
    "rank the nodes by its probabilities instead."
)
MAJORITY_ACCURACY_AND_CHANCE_RANKING = (
    "The model's accuracy is no better than always predicting the majority class, "
    "and it ranks the nodes no better than chance."
)
MEAN_LEVEL = "The model is no better than always predicting the mean."
