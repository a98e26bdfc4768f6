"""Entry point of `python -m amgcn`."""

import sys

from amgcn.cli import main

if __name__ == "__main__":
    sys.exit(main())
