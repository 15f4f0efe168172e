"""The public calls. Each checks its arguments, fuses a pytree's leaves and binds a primitive."""
