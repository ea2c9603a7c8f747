"""The backend's tests need PyTorch, and are left out without it."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["*.py"]
