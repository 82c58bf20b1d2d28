"""Small pure functions from a problem and a device to a schedule."""
