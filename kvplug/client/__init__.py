"""The Python API (`Cache`, `Model`, `PagedKV`), and the code that copies KV between an engine and the pool."""
