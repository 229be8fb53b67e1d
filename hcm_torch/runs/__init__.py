"""Training and inference runs: output directories, manifests, resume, shards and sweeps."""
