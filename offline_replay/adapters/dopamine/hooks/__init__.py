"""The patches that give a stock agent our buffer in place of its own."""
