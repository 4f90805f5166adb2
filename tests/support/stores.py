"""Real Valkey and SeaweedFS servers on loopback."""

import itertools
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import obstore
import pytest

from kvplug.testing import wait_until

PROGRAMS = Path(__file__).resolve().parents[2] / "build/servers/bin"
PASSWORD = "hunter2-s3cr3t"
AWS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": PASSWORD, "AWS_EC2_METADATA_DISABLED": "true"}
_taken = set()


def program(name, remedy="`make servers` installs it from conda-forge"):
    if found := shutil.which(name, path=f"{PROGRAMS}:{os.environ['PATH']}"):
        return found
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is missing; {remedy}")


def free_port():
    """Below those that the kernel hands out, so that it stays free through a restart."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            if port not in _taken:
                _taken.add(port)
                return port


class Process:
    def __init__(self, command):
        self.folder, self._command = Path(tempfile.mkdtemp(prefix="kvplug-store-")), command

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(self._command, cwd=self.folder, stdout=log, stderr=log)

    def wait(self, condition, seconds=60):
        def holds():
            assert self.process.poll() is None, (self.folder / "log").read_text()[-3000:]
            return condition()

        try:
            wait_until(holds, seconds)
        except BaseException:
            self.kill()
            raise

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    @contextmanager
    def paused(self):
        self.pause()
        try:
            # The signal takes a moment to reach all of its threads.
            os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
            yield
        finally:
            self.resume()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.kill()
        shutil.rmtree(self.folder)


class Valkey(Process):
    def __init__(self, *flags, start=True):
        self.port = free_port()
        common = f"--bind 127.0.0.1 --port {self.port} --requirepass {PASSWORD} --masterauth {PASSWORD}"
        super().__init__([program("valkey-server"), *common.split(), "--save", "", *map(str, flags)])
        if start:
            self.start()

    def start(self):
        super().start()
        self.wait(lambda: "PONG" in self.run("ping"))

    def run(self, *command):
        cli = [program("valkey-cli"), "-h", "127.0.0.1", "-p", str(self.port), "-a", PASSWORD, "--no-auth-warning"]
        return subprocess.run([*cli, *map(str, command)], capture_output=True, text=True).stdout.strip()

    def config(self, **options):
        return {"type": "valkey", "url": f"redis://:{PASSWORD}@127.0.0.1:{self.port}", **options}


class ValkeyCluster:
    """Three primaries, each with a replica."""

    def __init__(self):
        flags = "--cluster-enabled yes --cluster-node-timeout 1000 --repl-diskless-sync-delay 0 --cluster-port"
        self.nodes = [Valkey(*flags.split(), free_port(), "--cluster-replica-validity-factor", 0) for _ in range(6)]
        addresses = [f"127.0.0.1:{node.port}" for node in self.nodes]
        self.nodes[0].run("--cluster", "create", *addresses, "--cluster-replicas", 1, "--cluster-yes")
        self.wait_until_whole()

    def wait_until_whole(self):
        wait_until(lambda: all("cluster_state:ok" in node.run("cluster", "info") for node in self.nodes), 60)
        wait_until(
            lambda: sum("master_link_status:up" in node.run("info", "replication") for node in self.nodes) == 3, 60
        )

    def primaries(self):
        return [node for node in self.nodes if node.run("role").startswith("master")]

    def config(self, **options):
        return self.nodes[-1].config(**options)

    def pause(self):
        for node in self.nodes:
            node.pause()

    def resume(self):
        for node in self.nodes:
            node.resume()

    def close(self):
        for node in self.nodes:
            node.close()


class SeaweedS3(Process):
    def __init__(self):
        ports = {
            f"{part}.port{kind}": free_port()
            for part, kind in itertools.product(("master", "volume", "filer", "s3"), ("", ".grpc"))
        }
        self.endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        flags = "server -s3 -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3.ip.bind=127.0.0.1 -s3.port.iceberg=0"
        flags += " -s3.config=s3.json -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=20"
        flags += " -volume.minFreeSpace=0 -filer.localSocket=filer.sock -s3.localSocket=s3.sock"
        super().__init__([program("weed"), *flags.split(), *(f"-{name}={port}" for name, port in ports.items())])
        keys = [{"accessKey": AWS["AWS_ACCESS_KEY_ID"], "secretKey": PASSWORD}]
        identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        (self.folder / "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")  # seven take it seconds
        self.start()
        # Its first write is quick, and the next takes 19 s.
        for _ in range(2):
            self.wait(self._make_bucket)

    def config(self, **options):
        return {"type": "s3", "bucket": "test", "endpoint": self.endpoint, "region": "us-east-1", **options}

    def _make_bucket(self):
        signed = [
            "curl",
            "-sf",
            "-m10",
            "--noproxy",
            "*",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "-u",
            f"test:{PASSWORD}",
        ]
        subprocess.run([*signed, "-XPUT", f"{self.endpoint}/test"], capture_output=True)
        keys = {"access_key_id": "test", "secret_access_key": PASSWORD, "region": "us-east-1"}
        once = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
        with suppress(OSError, obstore.exceptions.BaseError):
            return obstore.store.S3Store("test", endpoint=self.endpoint, **keys, **once).put("ready", bytes(9000))
