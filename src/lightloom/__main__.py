"""`python -m lightloom`."""

import sys

from lightloom.cli import main

if __name__ == "__main__":
    sys.exit(main())
