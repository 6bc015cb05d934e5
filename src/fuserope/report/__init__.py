"""What the passes did, for people: as text, as plain data, and as a page."""
