"""Errors, settings, paths, the cache, threading and plotting, shared by all packages."""
