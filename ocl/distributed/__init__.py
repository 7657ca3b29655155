"""The device mesh, the links between processes, and the watchdog."""
