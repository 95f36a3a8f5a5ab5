"""The worker pool: ranks on this machine that run functions for their parent."""
