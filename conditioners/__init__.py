"""The bundled conditioning schemes, one file each."""
