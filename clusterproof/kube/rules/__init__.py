"""Pure functions from API objects and records to findings. A finding's hosts are nodes."""
