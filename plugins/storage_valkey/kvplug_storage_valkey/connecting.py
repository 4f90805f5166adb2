"""Makes a client, of the right kind and for the nodes that are up."""

from contextlib import closing, suppress
from typing import Any

import glide_sync as glide

import kvplug
from kvplug_storage_valkey import cluster
from kvplug_storage_valkey.options import Address, Options, Target, read_file
from kvplug_storage_valkey.ports import CONNECT_SECONDS, Ports

NO_PRIMARY = "No primary node"
_CERTIFICATE_RELOAD_SECONDS = 5


class Connector:
    def __init__(self, options: Options, ports: Ports) -> None:
        self.target = Target.of(options)
        self._options, self._ports = options, ports
        self._is_cluster = True if options.cluster is None and len(self.target.nodes) > 1 else options.cluster
        self._cluster_nodes: list[Address] = []
        self._has_connected = False
        # glide would print a line for each try to reconnect. kvplug logs failures itself.
        glide.Logger.init(glide.LogLevel.OFF)

    def connect(self) -> Any:
        try:
            return self._connect_through(self.target.nodes)
        except (glide.GlideError, kvplug.UnavailableError):
            # A cluster outlives the nodes that the config names.
            if not (others := [node for node in self._cluster_nodes if node not in self.target.nodes]):
                raise
            with suppress(glide.GlideError, kvplug.UnavailableError):
                return self._connect_through(others)
            raise

    def _connect_through(self, nodes: list[Address]) -> Any:
        nodes = self._without_closed_ports(nodes)
        if self._is_cluster is None:
            # A cluster client only times out on a standalone node, so a standalone client asks which kind the node is.
            with closing(self._create_for_any_role(nodes)) as client:
                self._is_cluster = b"cluster_enabled:1" in client.custom_command(["INFO", "cluster"])
        if not self._is_cluster:
            # While the address still names the old primary, that node can serve reads.
            takes_a_replica = self._has_connected and len(self.target.nodes) == 1
            client = self._create_for_any_role(nodes) if takes_a_replica else self._create(nodes, False)
            self._has_connected = True
            return client
        client = self._create(nodes, True)
        self._ports.forget_all()  # a cluster's client fails at once on a closed port, and goes on with the other nodes
        with suppress(glide.GlideError):
            self._cluster_nodes = cluster.all_nodes(client, asked=nodes[0])
        return client

    def _without_closed_ports(self, nodes: list[Address]) -> list[Address]:
        accepting, reason = [], ""
        for position, node in enumerate(nodes):
            try:
                self._ports.watch(node)
            except OSError as error:
                reason = error.strerror or str(error)
                continue
            if self._is_cluster:
                return nodes[position:]  # one node reports the others, and a cluster client tries them all at once
            accepting.append(node)
        if not accepting:
            raise kvplug.UnavailableError(f"{self.target}: {reason}")
        return accepting

    def _create_for_any_role(self, nodes: list[Address]) -> Any:
        try:
            return self._create(nodes, False)
        except glide.ClosingError as error:
            if NO_PRIMARY not in str(error):
                raise
        # This mode is only the second try, since in it glide reports a wrong password as a timeout.
        return self._create(nodes, False, node_discovery_mode=glide.NodeDiscoveryMode.STATIC)

    def _create(self, nodes: list[Address], is_cluster: bool, **more: Any) -> Any:
        target = self.target
        kinds: tuple[Any, Any, Any] = (
            (_ClusterClient, glide.GlideClusterClientConfiguration, glide.AdvancedGlideClusterClientConfiguration)
            if is_cluster
            else (_NodeClient, glide.GlideClientConfiguration, glide.AdvancedGlideClientConfiguration)
        )
        client, settings, advanced = kinds
        config = settings(
            [glide.NodeAddress(*node) for node in nodes],
            use_tls=target.uses_tls,
            credentials=glide.ServerCredentials(target.password, target.username) if target.password else None,
            database_id=target.database or None,
            request_timeout=int(self._options.timeout_seconds * 1000),
            # By default it waits ever longer, and hits would return long after the server has.
            reconnect_strategy=glide.BackoffStrategy(num_of_retries=3, factor=100, exponent_base=2),
            advanced_config=advanced(
                connection_timeout=CONNECT_SECONDS * 1000,
                tls_config=self._certificates() if target.uses_tls else None,
            ),
            **more,
        )
        try:
            return client.create(config)
        except glide.GlideError:
            # glide keeps even a client that never connected, and would connect it in each child of a fork.
            if unconnected := getattr(config, "kvplug_client", None):
                unconnected.close()
            raise

    def _certificates(self) -> glide.TlsAdvancedConfiguration:
        """Certificates get rotated, so each new client reads the files again. glide rereads the client's own."""
        options = self._options
        return glide.TlsAdvancedConfiguration(
            root_pem_cacerts=read_file(options.ca_file) if options.ca_file else None,
            client_cert_path=options.cert_file,
            client_key_path=options.key_file,
            cert_reload_interval_seconds=_CERTIFICATE_RELOAD_SECONDS if options.cert_file else None,
        )


class _FoundThroughConfig:
    """`create` gives no other way to reach a client whose connecting failed."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        config.kvplug_client = self


class _NodeClient(_FoundThroughConfig, glide.GlideClient):
    pass


class _ClusterClient(_FoundThroughConfig, glide.GlideClusterClient):
    pass
