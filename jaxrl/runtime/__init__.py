"""Process services: argument validation, memory and cores, threads, signals and progress."""
