"""Train the backbone's components: the small autoencoder, transformer and refiner, and the LoRA adaptation."""
