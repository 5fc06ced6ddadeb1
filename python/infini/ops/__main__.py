"""`python -m infini.ops`."""

import sys

from infini.ops._commands import main

if __name__ == "__main__":
    sys.exit(main())
