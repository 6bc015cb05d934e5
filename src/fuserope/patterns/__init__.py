"""One file or folder for each thing that fuserope recognises. None of them edits a graph."""
