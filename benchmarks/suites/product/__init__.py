"""Matrix products: dense, on packed weights, and in groups."""
