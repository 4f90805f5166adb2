"""Settings, from a mapping or a file."""

from kvplug.config.schema import Choice, Config, ConfigSource, CopyConfig, load_config

__all__ = ["Choice", "Config", "ConfigSource", "CopyConfig", "load_config"]
