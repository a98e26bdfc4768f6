# For mypy. The code is models.py at the top of the repository.
from models import *  # noqa: F403
