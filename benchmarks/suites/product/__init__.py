"""Matrix products: dense, scaled, on packed weights and in groups; and convolutions."""
