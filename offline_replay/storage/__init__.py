"""Frames by row number, in memory or packed on disk; the cache."""
