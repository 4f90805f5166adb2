"""The plugins that come with kvplug. Each is loaded through its entry point, like any other."""
