"""Whether the facilities that only Linux has are used: memfd, affinity, prctl and /proc."""

import os
import sys

#: Setting `VECENV_PORTABLE` makes Linux run the code that macOS runs, so that it can be tested there.
LINUX = sys.platform == "linux" and not os.environ.get("VECENV_PORTABLE")
