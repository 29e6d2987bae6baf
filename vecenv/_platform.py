"""Whether the facilities that only Linux has are used: memfd, affinity, prctl and /proc."""

import os
import sys

#: Setting `VECENV_PORTABLE` makes Linux run the code that macOS runs, so that it can be tested there.
LINUX = sys.platform == "linux" and not os.environ.get("VECENV_PORTABLE")
#: These limit the threads of the numerical libraries.
THREAD_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"
