"""What INFO MEMORY says of each primary: how full it is, and whether it would evict kvplug's keys."""

import re
from typing import Any

import glide_sync as glide

import kvplug


def read_memory(client: Any) -> list[dict[str, str]]:
    found = client.info([glide.InfoSection.MEMORY])
    replies = found.values() if isinstance(found, dict) else [found]
    return [dict(re.findall(r"^(\w+):(\S*)", reply.decode(errors="replace"), re.MULTILINE)) for reply in replies]


def total_usage(nodes: list[dict[str, str]]) -> kvplug.Usage:
    used, most = (sum(int(node.get(name, 0)) for node in nodes) for name in ("used_memory", "maxmemory"))
    return kvplug.Usage(capacity_bytes=most or None, used_bytes=used)


def eviction_problems(nodes: list[dict[str, str]], keys_expire: bool) -> list[tuple[str, str]]:
    """The store's eviction problems, each with its remedy. Empty for a hosted store that hides these settings."""
    problems = {}
    for node in nodes:
        policy = node.get("maxmemory_policy", "")
        if node.get("maxmemory") == "0" and not keys_expire:
            problem = "the store has no maxmemory, so it evicts nothing and grows until its machine is full"
            problems[problem] = "Set the store's maxmemory."
        if policy == "noeviction" and (node.get("maxmemory") != "0" or not keys_expire):
            problem = "its maxmemory-policy is noeviction, so writes fail once it is full"
            problems[problem] = "Set the store's maxmemory-policy to allkeys-lru."
        if policy.startswith("volatile-") and not keys_expire:
            problem = f"its maxmemory-policy, {policy}, never evicts kvplug's keys, since they have no expiry"
            problems[problem] = "Set the store's maxmemory-policy to allkeys-lru, or give the tier `expire_seconds`."
    return list(problems.items())
