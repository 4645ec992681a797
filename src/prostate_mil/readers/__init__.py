"""Study discovery and series selection."""
