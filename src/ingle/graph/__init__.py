"""What a model computes, as typed operations on named weights. Nothing here knows a device, an address or a stride."""
