"""Model directories: resolution, download, upload, manifests, model cards and weight serialization."""
