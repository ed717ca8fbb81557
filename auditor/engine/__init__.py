"""The engine prepares each setting, applies the methods to it, and gives the results."""
