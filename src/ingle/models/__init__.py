"""Model families: each lays out its network from shared blocks. Only this package knows architectures by name."""
