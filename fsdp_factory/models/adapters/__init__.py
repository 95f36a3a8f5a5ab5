"""PEFT adapters. PEFT is optional, so it is imported only once a model asks for it."""
