"""PyTorch modules, losses, weight import and ONNX export."""
