"""`python -m fuserope check`: whether the promise holds on this machine."""
