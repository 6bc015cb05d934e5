"""fuserope outside its backend: exported programs, saved plans, and the way into Inductor."""
