import pytest

pytest.register_assert_rewrite("tests.deploy.support")


@pytest.fixture(scope="session")
def objects():
    from tests.deploy.support import EVERYTHING, render

    return render(EVERYTHING)
