"""Python imports this as it starts, while its folder is on PYTHONPATH. So `vecenv run` reaches every child process."""

import importlib
import importlib.util
import json
import os
import sys


def _start() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [each for each in sys.path if each != folder]
    request = json.loads(os.environ.get("VECENV_PROGRAM", "{}"))
    if request.get("prefix") == sys.prefix:  # a simulator may start an interpreter of its own
        sys.path.insert(0, request["home"])  # a checkout need not be installed
        try:
            importlib.import_module("vecenv")
        finally:
            del sys.path[0]
        importlib.import_module("vecenv._programs.installing").activate(request["choices"])
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):  # the system or the user has one too
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)


_start()
