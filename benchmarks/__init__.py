"""Speed benchmarks against baselines built from standard libraries. See docs/performance.md."""
