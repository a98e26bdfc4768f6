"""One reader for each input format. Each returns a `Dataset` or its parts."""
