"""Our model beside the peers' in a single run. See docs/benchmarks.md."""
