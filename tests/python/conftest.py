import pytest
from nodes import WAIT_LIMIT, Site
from web import Web

import foreshore


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    site.close()


@pytest.fixture(params=["remote", "embedded"])
def db(request, site):
    """The one API, by each way in."""
    if request.param == "embedded":
        db = site.embedded()
    else:
        db = foreshore.login(site.ticket("client", "client"), site.folder / "client")
    with db:
        yield db.with_timeout(WAIT_LIMIT)


@pytest.fixture
def web(site):
    return Web(site.core.url, site.token("boss", "--role=admin"))


@pytest.fixture
def manager(site):
    return Web(site.core.url, site.token("boss", "--role=admin", "--manage"))
