"""Reading and writing the files of trained drafters."""
