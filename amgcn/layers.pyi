# For mypy. The code is layers.py at the top of the repository.
from layers import *  # noqa: F403
