"""What runs beside the kernel, in its process: it calls the kernel, and never judges."""
