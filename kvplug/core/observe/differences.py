"""The models in a status, each with the reason why it shares no KV with another engine that seems to serve it."""

import json
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import asdict, replace

from kvplug.core.layout import Layout, fields_difference, groups_difference
from kvplug.core.namespace import Registration
from kvplug.core.registry import Registry
from kvplug.core.status import ModelStatus
from kvplug.core.steps import Steps

_MAX_PATH_PARTS = 16
_FINGERPRINT = re.compile(r"((content-)?[0-9a-f]{32}\+?)+")


def models_status(registry: Registry) -> Steps[list[ModelStatus]]:
    deployments, variants, rows, models = list(registry.deployments.values()), _Variants(), [], []
    for deployment in deployments:
        if deployment.ranks and not deployment.first.purpose:  # its engine may have left during a pause
            first = deployment.first
            first = replace(first, local_ranks=deployment.host_ranks) if deployment.host_ranks else first
            rows.append((first, len(deployment.ranks), list(deployment.owners.values()), deployment.set_apart))
            variants.add(rows[-1][0])
        yield None
    for registration in registry.departed.values():
        variants.add(registration)
    for registration, ranks, owners, set_apart in rows:
        identity, world_size = registration.identity, registration.rank.world_size
        models.append(
            ModelStatus(
                name=identity.name,
                revision=identity.revision,
                engine=identity.engine,
                chunk_tokens=registration.chunk_tokens,
                ranks=ranks,
                world_size=world_size,
                references=len(owners),
                ranks_elsewhere=max(world_size - max(registration.local_ranks or world_size, ranks), 0),
                differs=set_apart or variants.why_not_shared(registration) or variants.other_name(registration),
                served_name=next(filter(None, (owner.served_name for owner in owners)), ""),
                processes=sorted({owner.process for owner in owners} - {0}),
                instance=registration.instance,
            )
        )
        yield None
    return models


class _Variants:
    """The distinct registrations under each name. Equal replicas count as one, so that comparing stays cheap."""

    def __init__(self) -> None:
        self._by_name: dict[Hashable, dict[Hashable, dict[str, Registration]]] = defaultdict(dict)
        self._by_similarity: dict[Hashable, dict[str, str]] = defaultdict(dict)  # two names at most, with revisions

    def add(self, registration: Registration) -> None:
        name, groups, rank = registration.identity.name, registration.groups, registration.rank
        variant = registration.identity, rank.sizes, rank.pp, registration.chunk_tokens, tuple(groups.items())
        for heading in name, (name, frozenset(groups)):
            instances = self._by_name[heading].setdefault(variant, {})
            # Two instances are enough for one of them to belong to another engine.
            if len(instances) < 2:
                instances[registration.instance] = registration
        for similarity in _similarity_keys(registration):
            if len(self._by_similarity[similarity]) < 2:
                self._by_similarity[similarity][name] = registration.identity.revision

    def other_name(self, here: Registration) -> str:
        """Advice, if another engine seems to have the same weights under another name. Otherwise empty."""
        for similarity in _similarity_keys(here):
            for name, revision in self._by_similarity[similarity].items():
                if name != here.identity.name:
                    more = "" if revision == here.identity.revision else ' and fingerprint = "content"'
                    if more and _are_by_content(revision, here.identity.revision):
                        continue  # the weights are known to differ
                    return f"it is named {name!r} there; if the weights are the same, set model_name{more} in both"
        return ""

    def why_not_shared(self, here: Registration) -> str:
        """Describes the difference from the first other engine that shares no KV with this one.

        Empty if there is none.
        """
        # An engine may register each of its groups as a model, so those with the same groups come first.
        alike = (here.identity.name, frozenset(here.groups))
        heading = alike if any(self._others(alike, here)) else here.identity.name
        return next(filter(None, (_difference(here, other) for other in self._others(heading, here))), "")

    def _others(self, heading: Hashable, here: Registration) -> Iterator[Registration]:
        variants: Iterable[dict[str, Registration]] = self._by_name[heading].values()
        for instances in variants:
            yield from (other for name, other in instances.items() if not (here.instance and name == here.instance))


def _similarity_keys(registration: Registration) -> list[Hashable]:
    """Two engines that have one of these keys in common seem to serve the same model."""
    identity = registration.identity
    if not identity.engine:
        return []
    similarity_keys: list[Hashable] = []
    if _FINGERPRINT.fullmatch(identity.revision):
        similarity_keys.append((identity.engine, identity.revision))
    # Engines are also similar if their settings differ only in the model's path. A name without a slash counts as a
    # path if it appears in the settings.
    has_slash = "/" in identity.name
    path = identity.name if has_slash else json.dumps(identity.name)
    if has_slash or path in identity.settings:
        settings = identity.settings.replace(path, "" if has_slash else '""')
        shape = identity.engine, settings, registration.rank.sizes, tuple(registration.groups.items())
        is_folder = identity.name.startswith(("/", ".")) or not has_slash
        similarity_keys += [(shape, identity.revision), *[(shape, None)] * is_folder]
    return similarity_keys


def _are_by_content(*revisions: str) -> bool:
    return all(revision.startswith("content-") and _FINGERPRINT.fullmatch(revision) for revision in revisions)


def _difference(here: Registration, there: Registration) -> str | None:
    def plain(registration: Registration) -> dict[str, Any]:
        identity, sizes = asdict(registration.identity), ("tp_size", "pp_size", "cp_size")
        fields = {name: identity[name] for name in ("engine", "revision", "hasher")}
        is_sliced = all(layout.tp_slice for layout in registration.groups.values())
        return {
            **fields,
            "tp_shards": "set" if is_sliced else "unset",
            **dict(zip(sizes, registration.rank.sizes, strict=True)),
            **({"tp_size": 1} if is_sliced else {}),
            "chunk_tokens": registration.chunk_tokens,
        }

    if difference := fields_difference(plain(here), plain(there)):
        if not (difference.startswith("revision") and _FINGERPRINT.fullmatch(here.identity.revision)):
            return difference
        if _are_by_content(here.identity.revision, there.identity.revision):
            return f"{difference}: the files of the weights, configs or code differ"
        return f'{difference}; if the weights are copies, set fingerprint = "content" in both'
    if here.identity.settings != there.identity.settings:
        # Only the path, since an engine's settings may hold secrets.
        return f"{_path('settings', _parsed(here), _parsed(there))} differs"
    return groups_difference(_first_slices(here), _first_slices(there)) if here.rank.pp == there.rank.pp else None


def _first_slices(registration: Registration) -> dict[str, Layout]:
    """The layouts by the engine's groups, with each slice's index set to 0. A group's slices differ in nothing else."""
    return {
        layout.engine_group(name): replace(layout, tp_slice=layout.tp_slice and replace(layout.tp_slice, index=0))
        for name, layout in registration.groups.items()
    }


def _parsed(registration: Registration) -> object:
    try:
        return json.loads(registration.identity.settings)
    except (ValueError, RecursionError):
        return None


def _path(path: str, here: object, there: object, depth: int = 0) -> str:
    if isinstance(here, list) and isinstance(there, list):
        here, there = dict(enumerate(here)), dict(enumerate(there))
    if isinstance(here, dict) and isinstance(there, dict) and depth < _MAX_PATH_PARTS:
        with suppress(RecursionError):
            for key in {**here, **there}:
                if here.get(key, ...) != there.get(key, ...):
                    return _path(f"{path}.{key}", here.get(key), there.get(key), depth + 1)
    return path
