import pytest

from covey.common.trust import trusting


@pytest.fixture(autouse=True)
def trust():
    """The fixtures name code that no command here has named."""
    with trusting(True):
        yield
