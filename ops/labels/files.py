"""Names of the files in the label artifacts."""

PROMPTS = "prompts.parquet"
VECTORS = "vectors.zarr"
STATS = "stats.safetensors"
CANARY_PROMPTS, CANARY_VECTORS = "canaries.json", "canaries.safetensors"
