import pytest
from support.commands import serving


@pytest.fixture(scope="package")
def server(model):
    with serving(model, admin_key="admin") as running:
        yield running
