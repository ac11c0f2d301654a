"""Rules that replace standard nodes with kernels, for the fast target on the CPU."""
