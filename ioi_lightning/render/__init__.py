"""Cameras, meshes, shading and two rasterizers. Keeps to Python 3.9, the version of conda-forge's pytorch3d build."""
