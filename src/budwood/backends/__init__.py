"""The few operations that a transformer needs, once for each kind of device."""
