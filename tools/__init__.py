"""Programs that maintain the repository. They are no part of the package."""
