"""The pool: which chunks it has, who is using them, and which to evict. Only this package pins and frees chunks."""
