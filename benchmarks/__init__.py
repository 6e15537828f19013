"""clusterproof's own speed, each figure beside a baseline measured in turn with it. See docs/performance.md."""
