"""What every layer may use: errors, options, replies, checks, storage, the log and locks."""
