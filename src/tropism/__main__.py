"""`python -m tropism` is the `tropism` command."""

import sys

from tropism.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
