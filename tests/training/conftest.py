import gin
import pytest

from tests.training.runs import recorded


@pytest.fixture(autouse=True)
def _leave_gin_clean():
    gin.clear_config()
    yield
    gin.clear_config()


@pytest.fixture
def breakout(tmp_path_factory):
    return recorded(tmp_path_factory.getbasetemp(), "Breakout")


@pytest.fixture
def cartpole(tmp_path_factory):
    return recorded(tmp_path_factory.getbasetemp(), "CartPole-v1")
