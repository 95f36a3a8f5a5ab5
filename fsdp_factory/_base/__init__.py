"""What every layer uses: errors, the log, the forward chain, and other packages' private names."""
