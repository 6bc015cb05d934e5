"""All that runs while Dynamo traces: read-backs, and the paths that libraries take uncompiled."""
