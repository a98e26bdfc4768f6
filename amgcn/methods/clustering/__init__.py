"""The methods of the clustering task. None of them can read a label."""
