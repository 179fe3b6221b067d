"""The small, locally pre-trained backbone: a narrow Wan transformer, a patch autoencoder and its refiner."""
