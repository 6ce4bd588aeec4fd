"""Where the store goes by default."""

import os

import pytest

from sdtriton.client import InvalidRequestError, SdtritonError
from sdtriton.gateway.store.store import Store, StoreLocation
from sdtriton.ops.options.store import locate_store


def test_a_read_only_repository_still_serves_unless_that_would_drop_its_keys(tmp_path, monkeypatch):
    def locate():
        return locate_store(tmp_path / "models", None, None, None, print)

    def locate_read_only():
        with monkeypatch.context() as read_only:
            read_only.setattr(os, "access", lambda *_: False)
            return locate()

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    with Store(locate()) as store:
        # Stock Triton takes every folder for a model.
        assert (tmp_path / "models/.sdtriton/config.pbtxt").exists()
        assert (tmp_path / "models/.sdtriton/state/store.db").stat().st_mode & 0o077 == 0
        assert locate_read_only().folder.is_relative_to(tmp_path / "home")
        store.keys.add("alice", "secret")
    with pytest.raises(SdtritonError, match="holds API keys"):
        locate_read_only()


@pytest.mark.parametrize(
    "urls", [("mysql://me:hunter2@db/x", None), ("hunter2", None), (None, "s3://me:hunter2@bucket")]
)
def test_a_wrong_url_is_named_without_its_password(tmp_path, urls):
    with pytest.raises(InvalidRequestError, match=r"^--(database|storage) must be") as raised:
        Store(StoreLocation(tmp_path, *urls))
    assert "hunter2" not in str(raised.value)
