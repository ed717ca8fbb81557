"""The commands' work: each prepares its settings, runs the methods and gives the results."""
