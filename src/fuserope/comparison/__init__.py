"""`explain(compare=True)`: the compiled model beside the uncompiled one, on copies."""
