"""Makes a C library of a compiled model."""
