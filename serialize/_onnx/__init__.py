"""Export to ONNX, and playing an exported file."""
