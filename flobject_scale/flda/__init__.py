"""Flow-based latent Dirichlet allocation (Li, Givoni and Frey, 2011), on arrays."""
