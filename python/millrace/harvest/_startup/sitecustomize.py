"""`millrace harvest run` puts this folder first on PYTHONPATH, so the job's Pythons run this."""

import importlib.machinery
import importlib.util
import os
import sys

try:
    from millrace.harvest import _automatic

    _automatic.install()
except ImportError as error:
    print(f"millrace: {sys.executable} cannot offer bubbles: {error}", file=sys.stderr)

# The one that this file hides.
_others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", _others)
if _hidden and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
