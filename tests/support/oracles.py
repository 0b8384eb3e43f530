"""Imports parts of the libraries that define outside formats.

`make setup` puts them in a folder of their own, without their dependencies: those are for training
and calibration, take gigabytes, and conflict with ours.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from unittest.mock import MagicMock

FOLDER = Path(sys.prefix) / "oracles"


def import_oracle(name, *, bare=(), absent=()):
    """The `bare` packages' __init__ is not run, and the `absent` modules are mocks meanwhile."""
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    for package in bare:
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(FOLDER.joinpath(*package.split(".")))]
        sys.modules.setdefault(package, module_from_spec(spec))
    mocks = {each: MagicMock() for each in absent if each not in sys.modules}
    sys.modules.update(mocks)
    try:
        return import_module(name)
    finally:
        for each in mocks:
            del sys.modules[each]
