"""The pool: which chunks it has, who may use them, and which give way. Only this package pins and frees."""
