from contextlib import closing

import pytest
from mock_s3 import MockS3
from store_fixtures import *  # noqa: F403


@pytest.fixture
def mock():
    with closing(MockS3()) as server:
        yield server


@pytest.fixture
def aws_files(tmp_path, monkeypatch):
    """The config file and the credentials file, which do not exist yet."""
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    return tmp_path / "config", tmp_path / "credentials"
