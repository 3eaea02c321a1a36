"""Python runs this at start-up if its folder is on PYTHONPATH. It puts a rank or a tuning process on Ada's path."""

import pytest

from support import as_ada

as_ada.install_here(pytest.MonkeyPatch())
