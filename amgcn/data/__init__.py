"""The `Dataset` container, its readers, splits, feature preprocessing and synthetic graphs."""
