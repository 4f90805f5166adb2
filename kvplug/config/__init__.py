"""Settings, from a mapping, a file and the environment."""

from kvplug.config.choices import Choice, choice_of, choices_of, codec_of
from kvplug.config.loading import ConfigSource, load_config
from kvplug.config.schema import Config, CopyConfig

__all__ = ["Choice", "Config", "ConfigSource", "CopyConfig", "choice_of", "choices_of", "codec_of", "load_config"]
