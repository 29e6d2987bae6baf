"""`python -m vecenv`."""

import sys

from vecenv._cli import main

if __name__ == "__main__":
    sys.exit(main())
