"""Label and clinical tables, and their join to studies."""
