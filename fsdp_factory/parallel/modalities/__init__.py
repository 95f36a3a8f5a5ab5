"""Models whose batches may or may not have images or sound, so that ranks run different modules.

A block that text does not reach is no unit of its own: every rank gathers and reduces it with the root,
whether it runs there never, once or twice.
"""
