"""The devices and hosts that train together, and how they exchange tensors."""
