"""These modules look after the running process: its devices, memory, signals and progress bars."""
