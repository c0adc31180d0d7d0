"""All that touches Dopamine."""
