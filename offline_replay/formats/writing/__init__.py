"""Writing checkpoint files."""
