"""The names under which a tier keeps chunks.

In a tier that can erase by tenant, a tenant's chunk is named by its key and the tenant's label. It is also looked for
under its key alone, which is how it was stored if the tenant was not known, as in format 1.
"""

import threading
from collections.abc import Iterable, Sequence

from kvplug.core.tiers import BackingTier, implements

_MAX_REMEMBERED = 2**16


class Names:
    """Maps keys to names. Safe from several threads."""

    def __init__(self, tier: BackingTier, find_unlabelled: bool) -> None:
        self.have_labels, self._find_unlabelled = implements(tier, "clear_tenant"), find_unlabelled
        self._found_unlabelled: dict[bytes, None] = {}
        self._lock = threading.Lock()

    def of(self, keys: Iterable[bytes], tenant: str) -> list[bytes]:
        if not (tenant and self.have_labels):
            return list(keys)
        label = bytes.fromhex(tenant)
        return [key + label for key in keys]

    def may_be_unlabelled(self, tenant: str) -> bool:
        """Whether to look for this tenant's chunks under their keys alone too."""
        return bool(tenant) and self.have_labels and self._find_unlabelled

    def remember_unlabelled(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            self._found_unlabelled.update(dict.fromkeys(keys))
            if len(self._found_unlabelled) > _MAX_REMEMBERED:
                self._found_unlabelled = dict.fromkeys(list(self._found_unlabelled)[_MAX_REMEMBERED // 2 :])

    def forget_unlabelled(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            for key in keys if self._found_unlabelled else ():
                self._found_unlabelled.pop(key, None)

    def as_last_found(self, keys: Sequence[bytes], tenant: str) -> list[bytes]:
        """The names of these keys, without the label for each key that was last found without one."""
        names, unlabelled = self.of(keys, tenant), self._found_unlabelled
        if not (tenant and unlabelled):
            return names
        return [key if key in unlabelled else name for key, name in zip(keys, names, strict=True)]
