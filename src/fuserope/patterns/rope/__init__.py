"""Recognises rotary position embeddings, in any spelling. `pattern` ties the parts together."""
