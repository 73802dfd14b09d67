"""`python -m compjax`."""

import sys

from compjax.cli.main import main

sys.exit(main())
