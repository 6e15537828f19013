"""Real Spark, a real S3 server, Azurite and a FUSE mount, in namespaces whose only network is loopback."""
