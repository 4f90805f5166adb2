"""Tells which ranks share a server, also when some of them started before it."""

from collections.abc import Collection


def complete_server_ids(ids: Collection[str]) -> dict[str, str]:
    """Maps each `Cache.server_id` to one that is equal for the ranks of one server.

    An id is `RUN@PLACE`, and has no RUN in a cache that has not met its server. Such a cache will meet the server that
    others have found at its place. If in doubt the ids stay apart, which makes lookups slower and never wrong.
    """
    completed = {}
    for own in set(ids):
        met = {other for other in ids if other != own and other.endswith(own)} if own.startswith("@") else set()
        completed[own] = met.pop() if len(met) == 1 else own
    return completed
