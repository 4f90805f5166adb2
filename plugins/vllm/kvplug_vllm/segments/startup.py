"""Makes the parts that serve segments, or finds why this engine cannot."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

import kvplug
from kvplug_vllm import internals, memory, releases
from kvplug_vllm.facts import Engine
from kvplug_vllm.messages import Hello
from kvplug_vllm.scheduler import SchedulerHalf
from kvplug_vllm.segments import support
from kvplug_vllm.segments.messages import TokenLayout
from kvplug_vllm.segments.scheduler import SegmentScheduler
from kvplug_vllm.segments.slots import Slots
from kvplug_vllm.segments.worker import SegmentWorker

log = logging.getLogger("kvplug")


def start_segment_worker(
    engine: Engine, config: Any, kv_config: Any, tensors: Mapping[str, torch.Tensor], model: kvplug.Model
) -> tuple[SegmentWorker, TokenLayout] | tuple[None, str]:
    if reason := support.why_not(config, engine):
        return None, reason
    (group,) = engine.groups
    pages = memory.pages_of(group.name, kv_config, tensors)
    try:
        slots = Slots(memory.layer_modules(config), pages, group.block_size, config.model_config.dtype)
        return SegmentWorker(model, slots, partial(support.frequencies, config)), slots.layout
    except kvplug.LayoutError as error:
        return None, str(error)


def start_segment_scheduler(
    half: SchedulerHalf,
    engine: Engine,
    pool: internals.BlockPool,
    config: Any,
    cache: kvplug.Cache,
    hellos: Sequence[Hello],
    has_scheduler_class: bool,
) -> SegmentScheduler:
    layout = next((hello.segments for hello in hellos if isinstance(hello.segments, str)), hellos[0].segments)
    # The scheduler class works only if kvplug is the engine's sole connector.
    if not (has_scheduler_class or isinstance(layout, str)):
        layout = "segments do not work inside a MultiConnector, whose other members would save approximate KV"
    if half.spans_hosts:
        layout = "segments do not work in an engine that spans hosts"
    settings = support.Settings.of(config, cache.config)
    if settings.marker is not None and isinstance(layout, str):
        log.warning("segment_marker is set, but %s", layout)
    # Older releases have no way to fail a request with our message, so there a bad request is only computed.
    can_fail_requests = has_scheduler_class and releases.has("segments")
    return SegmentScheduler(half, engine, pool, settings, layout, lambda: cache.config.hold_seconds, can_fail_requests)
