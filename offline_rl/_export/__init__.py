"""A trained policy as ONNX and torch.export files."""
