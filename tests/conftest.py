import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from tests.support.isolation import isolate

HOME = tempfile.mkdtemp(prefix="home")
isolate(HOME)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama in three bf16 shards. Copy it before changing it."""
    from tests.support.models import make_model

    return make_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    from tests.support.servers import run_minio

    with run_minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def proxy(minio):
    from tests.support.servers import Proxy

    with Proxy(minio.port) as server:
        yield server


@pytest.fixture(scope="session")
def medium(tmp_path_factory):
    """A random Llama of 190 MB: enough for many parts on S3."""
    from tests.support import synthetic

    return synthetic.write_model(tmp_path_factory.mktemp("medium"), synthetic.llama(512, 1024, 40, 8, 4, 1024))


@pytest.fixture(scope="session")
def medium_digests(medium, tmp_path_factory):
    """Of its conversion to safetensors."""
    from dist_convert import convert
    from tests.support.synthetic import model_digests

    return model_digests(convert(medium, tmp_path_factory.mktemp("clean"), to="safetensors").output)
