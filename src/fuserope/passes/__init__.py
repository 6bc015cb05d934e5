"""The only code that edits graphs."""
