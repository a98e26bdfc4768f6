"""The baselines of the paper's Table 2, and label propagation."""
