"""Starting processes, and the strategies by which they share the work."""
