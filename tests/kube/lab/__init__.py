"""A real one-node Kubernetes in namespaces of its own, with no route out."""
