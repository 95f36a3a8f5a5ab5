"""Features and their patches. torch is imported late here, so that a patch can come before it."""
