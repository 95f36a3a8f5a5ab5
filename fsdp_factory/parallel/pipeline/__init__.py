"""Pipeline parallelism (PP), by replay: every stage runs the model's own forward, from its start.

A node is one call of a block, or of a module with weights outside the blocks, and belongs to one stage. An
earlier stage's node is answered with the result that it had there, and a later stage's ends the pass. The
code between nodes, such as masks, RoPE and the loss, runs on each stage that reaches it. A dry run has found
which results are read after a cut. The others travel as a shape.
"""
