"""The arithmetic. `code` holds the kernels; the modules here plan their memory and lay out calls to them."""
