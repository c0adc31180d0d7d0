"""Looking at data, and looking after the cache."""
