"""Quality control and the preprocessing recipes."""
