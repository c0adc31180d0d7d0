"""Agents, losses, the runner, evaluation and recording."""
