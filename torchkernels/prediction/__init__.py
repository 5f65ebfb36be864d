"""ExactGP's predictions, and the caches that they share."""
