"""Reads an FX graph: what each node computes, and which memory it touches. Never edits one."""
