"""`python -m pipeline` is the `craftline` command."""

import sys

from pipeline.cli import main

sys.exit(main())
