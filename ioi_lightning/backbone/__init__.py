"""The frozen transformer, autoencoder and text encoder. ``family`` defines what a backbone must provide."""
