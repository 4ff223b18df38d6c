"""Ready-made tasks, a file each, and the readers that they share."""
