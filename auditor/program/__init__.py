"""This trusted package traces a model into a program, and analyses and runs that program."""
