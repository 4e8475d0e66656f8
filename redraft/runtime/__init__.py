"""Running an engine folder. The runtime knows an engine through its manifest alone."""
