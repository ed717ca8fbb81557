"""Noise as libraries and their users ship it, for accounting.

Each mechanism takes `share`. At 1 it has the least noise that its claim allows.
"""
