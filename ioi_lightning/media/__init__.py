"""Video, image, CSV and timestamp handling that is independent of any dataset format."""
