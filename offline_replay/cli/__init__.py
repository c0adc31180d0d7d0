"""The offline-replay command, one module a verb."""
