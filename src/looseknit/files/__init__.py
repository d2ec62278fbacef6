"""Reading and writing files, without torch."""
