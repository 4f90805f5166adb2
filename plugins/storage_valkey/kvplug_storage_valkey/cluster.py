"""A cluster's nodes, from CLUSTER SLOTS."""

from typing import Any

import glide_sync as glide

from kvplug_storage_valkey.options import Address


def is_cluster(client: Any) -> bool:
    return isinstance(client, glide.GlideClusterClient)


def all_nodes(client: Any, asked: Address) -> list[Address]:
    """The addresses of all primaries and replicas. A node that reports no host is reached at the `asked` host."""
    found = ((_host(node) or asked[0], node[1]) for _, _, *nodes in _slots(client) for node in nodes)
    return list(dict.fromkeys(found))


def routes_to_primaries(client: Any) -> list[glide.Route]:
    """One route for each primary, to scan them in turn. glide's own cluster scan hangs on a node that is down."""
    routes: dict[bytes, glide.Route] = {}
    for first_slot, _, primary, *_ in _slots(client):
        host, port, node_id = _host(primary), primary[1], primary[2]
        routes[node_id] = (
            glide.ByAddressRoute(host, port) if host else glide.SlotIdRoute(glide.SlotType.PRIMARY, first_slot)
        )
    return list(routes.values())


def _slots(client: Any) -> Any:
    return client.custom_command(["CLUSTER", "SLOTS"], glide.RandomNode())


def _host(node: Any) -> str | None:
    """Under `cluster-preferred-endpoint-type`, a node may give nothing, or "?" for a host name that it lacks."""
    return None if node[0] in (None, b"", b"?") else str(node[0].decode())
