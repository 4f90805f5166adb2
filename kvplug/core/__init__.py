"""Keys, layouts, tier contracts and the service. Nothing here touches KV bytes, sockets or torch."""
