"""The model and the sizes that all sides share."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKEN_BYTES = 46_080  # the KV of one token, in float32

# vLLM's block on a CPU. With chunks of that size, a hit leaves every side the same tokens to compute.
CHUNK_TOKENS = 128

# vLLM's own cache holds the longest prompt and little more.
MAX_MODEL_TOKENS = 2_304
OWN_CACHE_BYTES = 2_560 * TOKEN_BYTES
# What each connector gets on top of that. It holds all that any workload reuses.
POOL_BYTES = 2**30
