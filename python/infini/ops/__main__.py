"""`python -m infini.ops`, which is the same as the `infiniops` command."""

import sys

from infini.ops._commands import main

if __name__ == "__main__":
    sys.exit(main())
