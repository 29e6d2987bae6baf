"""One class for each kind of layer: its spaces, its arithmetic, its manifest entry and its ONNX form."""
