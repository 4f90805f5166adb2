import os

import pytest

from kvplug.connector import startup


@pytest.fixture(autouse=True)
def no_ambient_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("KVPLUG_")]:
        monkeypatch.delenv(name)
    startup._warn_once.cache_clear()


@pytest.fixture
def env(monkeypatch):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


@pytest.fixture
def file(tmp_path):
    def write(text, name="kv.yaml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write
