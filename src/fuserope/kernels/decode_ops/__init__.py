"""The two handwritten ops of `fuserope.ops`, for callers that keep a pool of states."""
