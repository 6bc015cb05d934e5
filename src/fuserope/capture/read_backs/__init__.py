"""Recognises `.item()` and `.tolist()` of sequence lengths, and the attention that uses them."""
