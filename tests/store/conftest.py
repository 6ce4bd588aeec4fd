import os

import pytest

from sdtriton.gateway.store.store import StoreLocation
from support import shared_store


@pytest.fixture(scope="module")
def postgres():
    with shared_store.postgres() as server:
        yield server


@pytest.fixture(scope="module")
def bucket_variables(tmp_path_factory):
    with shared_store.seaweedfs(tmp_path_factory.mktemp("s3")) as variables:
        yield variables


@pytest.fixture
def shared_location(postgres, bucket_variables, tmp_path, monkeypatch):
    for name, value in bucket_variables.items():
        monkeypatch.setenv(name, value)
    return StoreLocation(
        tmp_path / "unused", postgres.new_database(), f"s3://{shared_store.BUCKET}/{os.urandom(4).hex()}"
    )


@pytest.fixture(params=["sqlite and a folder", "postgresql and s3"])
def location(request, tmp_path):
    if request.param.startswith("sqlite"):
        return StoreLocation(tmp_path / "my state; é")
    return request.getfixturevalue("shared_location")
