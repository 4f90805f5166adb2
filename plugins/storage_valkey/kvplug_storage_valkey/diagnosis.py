"""The client reports most wrong settings as a timeout, so after a failed start the server is asked directly."""

import socket
import ssl
from contextlib import ExitStack, suppress

import kvplug
from kvplug_storage_valkey.options import Options, Target


def refuse_wrong_settings(options: Options) -> None:
    """Raises ConfigError if the server refuses the settings. Returns normally if the server may simply be down."""
    target = Target.of(options)
    context = _tls_context(options) if target.uses_tls else None
    with suppress(OSError), ExitStack() as cleanup:
        connection = cleanup.enter_context(socket.create_connection(target.nodes[0], timeout=1))
        try:
            if context:
                connection = cleanup.enter_context(context.wrap_socket(connection, server_hostname=target.nodes[0][0]))
        except ssl.SSLCertVerificationError as error:
            problem: str | None = f"fails the check of certificates ({error.verify_message}); see ca_file"
        else:
            problem = _ask(connection, target, options.cluster or (options.cluster is None and len(target.nodes) > 1))
        if problem:
            raise kvplug.ConfigError(f"{target} {problem}")


def _tls_context(options: Options) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=options.ca_file)
        if options.cert_file:
            context.load_cert_chain(options.cert_file, options.key_file, password="")
    except ssl.SSLError:
        raise kvplug.ConfigError(
            "ca_file, cert_file and key_file must be in PEM form, and the key unencrypted"
        ) from None
    return context


def _ask(connection: socket.socket, target: Target, wants_cluster: bool) -> str | None:
    with connection.makefile("rb") as replies:

        def run(*words: str) -> bytes:
            encoded = [word.encode() for word in words]
            connection.sendall(b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(w), w) for w in encoded))
            line = replies.readline(1024)
            return replies.read(int(line[1:]) + 2) if line.startswith(b"$") else line

        if target.password and run("AUTH", target.username or "default", target.password).startswith(b"-WRONGPASS"):
            return "refuses the credentials; see password_env and username_env"
        if b"_mode:sentinel" in run("INFO", "server"):
            return "is a Sentinel, which kvplug cannot ask: list the primary and its replicas, with `cluster = false`"
        if target.database and run("SELECT", str(target.database)).startswith(b"-ERR"):
            return f"has no database {target.database}"
        if b"cluster_enabled:0" not in run("INFO", "cluster"):
            return None
        if wants_cluster:
            return "is no cluster: give one url and leave `cluster` out, or for a primary and its replicas set it false"
        if len(target.nodes) > 1:
            return None  # another node may be the primary, or about to be
        return "is a replica: name its primary" if b"role:slave" in run("INFO", "replication") else None
