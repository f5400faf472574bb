"""Worker processes, Ray clusters and their failures, for backends and experiments alike."""
