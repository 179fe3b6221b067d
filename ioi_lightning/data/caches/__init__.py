"""Content-addressed caches of what is computed from a clip index: latents and fitted rigs."""
