"""A second host for real vLLM: namespaces of its own, joined to the tests' by a veth pair."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager, suppress

from vllm_process import Offline

FIRST, SECOND = "10.77.0.1", "10.77.0.2"
TWO_HOSTS = {"nnodes": 2, "master_addr": FIRST, "distributed_executor_backend": "mp"}
_PREPARE = "hostname second && ip link set lo up && mount -t tmpfs tmpfs /dev/shm && echo ready && exec sleep infinity"


class SecondHost:
    def __init__(self):
        links = json.loads(subprocess.check_output(["ip", "-json", "link"]))
        assert all(link["ifname"] == "lo" or "UP" not in link["flags"] for link in links), "run it under loopback.sh"
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", _PREPARE]
        self._holder = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"ready\n"
        self.enter = ["nsenter", f"--target={self._holder.pid}", "--net", "--uts", "--mount", "--wd"]
        subprocess.run(f"ip link add wire type veth peer name wire netns {self._holder.pid}".split(), check=True)
        for prefix, address in ([], FIRST), (self.enter, SECOND):
            subprocess.run(
                [*prefix, "sh", "-c", f"ip addr add {address}/24 dev wire && ip link set wire up"], check=True
            )

    @contextmanager
    def headless(self, model, flags, env):
        env = {**os.environ, **network(SECOND), "PYTHONPATH": os.path.dirname(__file__), **env}
        command = [*self.enter, "vllm", "serve", model, *flags, "--node-rank=1", "--headless"]
        process = subprocess.Popen(command, env=env, start_new_session=True)
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    @contextmanager
    def engine(self, monkeypatch, settings, first_env=None, second_env=None, in_process=False):
        """Half of its ranks run on the second host."""
        settings = {**settings, **TWO_HOSTS, "worker_extension_cls": "vllm_process.Pages"}
        with self.headless(settings["model"], flags_of(settings), second_env or {}):
            with monkeypatch.context() as patch:
                for name, value in {**network(FIRST), **(first_env or {})}.items():
                    patch.setenv(name, value)
                engine = Offline(settings, in_process)
            with engine:
                yield engine

    def __enter__(self):
        return self

    def __exit__(self, *_):
        subprocess.run(["ip", "link", "delete", "wire"], check=True)
        self._holder.kill()
        self._holder.communicate()


def network(address):
    return {"VLLM_HOST_IP": address, "GLOO_SOCKET_IFNAME": "wire"}


def flags_of(settings):
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={_text(value)}")
        for name, value in settings.items()
        if name != "model"
    ]


def _text(value):
    return json.dumps(value) if isinstance(value, dict) else str(value)
