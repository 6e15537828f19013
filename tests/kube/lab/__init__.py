"""A real Kubernetes in namespaces of its own, with no route out."""
