"""The update step: optimizers, the transfer to the device, and compilation. Internal."""
