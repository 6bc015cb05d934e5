"""Everything else between the matrix products: norms, activations, residuals, masks, copies."""
