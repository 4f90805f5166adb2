"""How a cache reaches its service: in this process, or through a server."""
