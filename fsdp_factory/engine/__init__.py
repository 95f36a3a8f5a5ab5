"""`ModelFactory.create`, the passes that it runs, and the engine that it leaves on the model."""
