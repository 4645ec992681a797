"""Storage of prepared studies."""
