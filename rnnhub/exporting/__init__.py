"""ONNX export. Only `tracing` and `verification` require the onnx extra."""
