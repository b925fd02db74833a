"""What tools exist, and the plain values that every other package passes around."""
