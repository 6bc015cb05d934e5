"""Plain frozen data shared by the recogniser and the kernel generator."""
