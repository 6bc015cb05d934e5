"""Reads graphs and says what they compute. Never edits one."""
