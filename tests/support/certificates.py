"""A certificate authority for tests of TLS on loopback."""

import subprocess


class Authority:
    """Another one in the same folder replaces its files, as a rotation does."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self.file, _ = self._create("ca")

    def issue(self, name):
        """Gives the files of the certificate and of its key."""
        flags = "-CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        return self._create(name, *flags.split())

    def _create(self, name, *flags):
        new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        new += f" -subj /CN={name} -keyout {name}.key -out {name}.crt"
        subprocess.run(["openssl", *new.split(), *flags], cwd=self._folder, check=True, capture_output=True)
        return self._folder / f"{name}.crt", self._folder / f"{name}.key"
