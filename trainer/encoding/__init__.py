"""The frozen VAE and text encoders, and filling their caches."""
