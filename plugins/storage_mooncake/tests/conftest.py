from mooncake_store import is_in_a_network_namespace

# Outside one, test_in_a_namespace.py runs that folder.
collect_ignore = ["test_in_a_namespace.py" if is_in_a_network_namespace() else "store"]
