# For mypy. The code is utils.py at the top of the repository.
from utils import *  # noqa: F403
