"""Command-line entry point: `python main.py -d citeseer -l 20`. See `python main.py --help`.

models.py and layers.py define the model and its objective, and utils.py its graphs and
constraints. The options are in amgcn/cli/parser.py, and training is in amgcn/training/.
"""

import sys

from amgcn.cli import main

if __name__ == "__main__":
    sys.exit(main())
