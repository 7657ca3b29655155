import pytest

from tests.release.uses import RELEASES


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.name)
def release(request):
    """The folder of each frozen release."""
    return request.param
