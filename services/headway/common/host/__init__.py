"""What the machine offers: cores, memory and NUMA nodes."""
