"""The model directory and its manifest, without PyTorch."""
