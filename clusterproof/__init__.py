"""Provision clusters, prove them with real work, and name the host, the cause and the fix when the proof fails."""

__version__ = "0.1.0"
