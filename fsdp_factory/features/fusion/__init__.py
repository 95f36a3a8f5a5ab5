"""Putting fused kernels into one model, wherever a trial shows that a module computes the same.

Each pass returns the names of the modules that it changed.
"""
