"""The backing tiers, below the pool. All of this runs on one event loop; only the tiers' own code runs on threads."""
