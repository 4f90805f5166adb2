"""Tells which ranks share a server, also when some of them started before it."""

from collections.abc import Collection


def complete_server_ids(ids: Collection[str]) -> dict[str, str]:
    """Maps each `Cache.server_id` to an id that is equal for all the ranks of one server.

    An id has the form `RUN@PLACE`. RUN is empty in a cache that has not reached its server yet. Such a cache will reach
    the server that other ranks have found at the same PLACE, so it gets their id. In case of doubt the ids stay
    different, which makes lookups slower but never wrong.
    """
    completed = {}
    for own in set(ids):
        met = {other for other in ids if other != own and other.endswith(own)} if own.startswith("@") else set()
        completed[own] = met.pop() if len(met) == 1 else own
    return completed
