"""From a source and a configuration to a cold, warm or active model."""
