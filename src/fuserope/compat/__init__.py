"""Every import of a private torch name, so that a torch upgrade touches this folder alone."""
